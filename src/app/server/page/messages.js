// How each message looks.

// Follows the conversation as it grows, unless the user has scrolled up.
function keepingAtEnd(change) {
  const turns = byId("turns");
  const isAtEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 60;
  change();
  if (isAtEnd) turns.scrollTop = turns.scrollHeight;
}

const addPicture = (parent, { name, url }) => Object.assign(add(parent, "img"), { alt: name, title: name, src: url });

function showQuestion(message, resend) {
  const turn = add(byId("turns"), "div", "turn user");
  for (const picture of message.images) addPicture(turn, picture);
  for (const { name, text } of message.attachments) {
    const fold = add(turn, "details");
    add(fold, "summary", "", name);
    add(fold, "div", "plain", text);
  }
  const shown = [add(turn, "div", "text plain", message.content), add(turn, "div", "foot changes")];
  addButton(shown[1], "Edit", () => {
    const editor = [add(turn, "textarea", "", message.content), add(turn, "div", "foot")];
    const showEditor = (isShown) => {
      for (const element of shown) element.hidden = isShown;
      if (!isShown) for (const element of editor) element.remove();
    };
    showEditor(true);
    editor[0].setAttribute("aria-label", "Edited text");
    editor[0].focus();
    addButton(editor[1], "Cancel", () => showEditor(false), "");
    addButton(editor[1], "Ask again", () => resend({ ...message, content: editor[0].value }), "main");
  });
}

class ReplyView {
  constructor() {
    const turn = add(byId("turns"), "div", "turn assistant");
    this.fold = Object.assign(add(turn, "details"), { hidden: true });
    add(this.fold, "summary", "", "Reasoning");
    this.reasoning = add(this.fold, "div", "reasoning");
    this.answer = new MarkdownView(turn);
    this.progress = add(turn, "progress");
    this.foot = add(turn, "div", "foot");
    this.status = add(this.foot, "span", "faint", "Waiting for a pass");
  }

  append(reasoning, content) {
    if (reasoning) this.reasoning.append(reasoning);
    if (content) this.answer.append(content);
    this.fold.hidden = !this.reasoning.firstChild;
    this.progress.hidden = true;
    this.status.textContent = content ? "Answering" : "Reasoning";
  }

  take({ type, delta, prompt_progress: prompt }) {
    if (type === "response.reasoning_text.delta") this.append(delta, "");
    if (type === "response.output_text.delta") this.append("", delta);
    if (!prompt) return;
    Object.assign(this.progress, { hidden: false, value: prompt.processed / prompt.total });
    const left = prompt.seconds_left > 0 ? `, ${duration(prompt.seconds_left)} left` : "";
    this.status.textContent = `Reading the prompt: ${prompt.processed} of ${prompt.total} tokens${left}`;
  }

  // It adds what the stream had not brought.
  finish(message, regenerate) {
    this.append(message.reasoning.slice(this.reasoning.textContent.length), message.content.slice(this.answer.text.length));
    Object.assign(this.status, { textContent: message.error || message.note, className: message.error ? "error" : "faint" });
    if (message.content) addButton(this.foot, "Copy", (event) => copyText(message.content, event.target));
    addButton(this.foot, "Regenerate", regenerate, "small changes");
  }
}

