// The open conversation and the list of all. The server keeps them, and writes each reply whether or not a page looks on.

let conversation = { messages: [] };
let visit = new AbortController(); // It ends when another conversation is shown.
let isSaving = false;

const pathOf = (id) => `conversations/${encodeURIComponent(id)}`;

// The server tells a prompt's progress in comments, so those count too.
async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const events = (rest + read.value).split("\n\n");
    rest = events.pop();
    for (const event of events) yield JSON.parse(event.slice(event.indexOf("{")));
  }
}

// An earlier turn goes on in a copy of the conversation, so that the later ones are not lost.
const askAgain = (index, question) =>
  ask([...conversation.messages.slice(0, index), question], index < conversation.messages.length - 2);
const regenerator = (index) => () => askAgain(index - 1, conversation.messages[index - 1]);

function adopt(stored) {
  conversation = stored;
  byId("send").textContent = stored.pending ? "Stop" : "Send";
  byId("turns").classList.toggle("is-replying", Boolean(stored.pending));
}

// Shows the pending reply until it has ended, through any loss of the connection.
async function follow(signal) {
  const { id, pending, messages } = conversation;
  const view = new ReplyView();
  for (let last = -1; !signal.aborted; await pause(1)) {
    try {
      const stream = await call(`v1/responses/${pending}?stream=true&starting_after=${last}`, { signal }).catch((error) => {
        if (error.status !== 404) throw error;
      });
      for await (const event of stream ? eventsOf(stream) : []) {
        last = event.sequence_number ?? last;
        keepingAtEnd(() => view.take(event));
      }
      const stored = await callJson(pathOf(id), { signal });
      if (stored.pending === pending) continue;
      if (stored.pending || stored.messages.length !== messages.length + 1) return show(stored);
      adopt(stored);
      return keepingAtEnd(() => view.finish(stored.messages.at(-1), regenerator(messages.length)));
    } catch (error) {
      if (error.status === 404) return show({ messages: [] });
      view.status.textContent = error.status ? error.message : "The server cannot be reached; trying again";
    }
  }
}

function show(stored) {
  visit.abort();
  visit = new AbortController();
  adopt(stored);
  if (location.hash.slice(1) !== (stored.id ?? "")) history.pushState(null, "", `#${stored.id ?? ""}`);
  if (stored.id) {
    byId("system").value = stored.system;
    byId("effort").value = stored.effort || "max";
    byId("temperature").value = stored.temperature ?? "";
  }
  byId("turns").replaceChildren();
  stored.messages.forEach((message, index) => {
    if (message.role === "user") showQuestion(message, (edited) => askAgain(index, edited));
    else new ReplyView().finish(message, regenerator(index));
  });
  if (stored.pending) follow(visit.signal);
  byId("turns").scrollTop = byId("turns").scrollHeight;
  showPanel();
  listConversations().catch(() => {});
}

async function ask(messages, isCopy = false) {
  if (isSaving) throw new Error("the last message is still on its way; wait a moment");
  const temperature = byId("temperature").value === "" ? null : Number(byId("temperature").value);
  const body = {
    messages, temperature, system: byId("system").value, effort: byId("effort").value, revision: conversation.revision, reply: true,
  };
  const isNew = isCopy || !conversation.id;
  isSaving = true;
  try {
    show(await callJson(isNew ? "conversations" : pathOf(conversation.id), { method: isNew ? "POST" : "PUT", body }));
  } catch (error) {
    if (error.status === 409) await openFromAddress();
    throw error;
  } finally {
    isSaving = false;
  }
}

async function openFromAddress() {
  const id = location.hash.slice(1);
  show(id ? await callJson(pathOf(id)) : { messages: [] });
}

let listedConversations = "";

async function listConversations() {
  const { data } = await callJson("conversations");
  const listed = JSON.stringify([conversation.id, data.map(({ id, title }) => [id, title])]);
  if (listed === listedConversations) return;
  listedConversations = listed;
  byId("conversations").replaceChildren();
  for (const { id, title } of data) {
    const row = add(byId("conversations"), "li");
    const link = Object.assign(add(row, "a", "", title || "Untitled"), { href: `#${id}`, title, onclick: () => showPanel() });
    if (id === conversation.id) link.setAttribute("aria-current", "page");
    addButton(row, "×", async () => {
      if (!confirm(`Delete "${title}" for good?`)) return;
      await call(pathOf(id), { method: "DELETE" });
      if (id === conversation.id) show({ messages: [] });
      else await listConversations();
    }).setAttribute("aria-label", `Delete ${title}`);
  }
}

// What was typed stays in its field until the server has stored it.
document.forms[0].onsubmit = reporting(async (event) => {
  event.preventDefault();
  if (conversation.pending) return call(`v1/responses/${conversation.pending}/cancel`, { method: "POST" });
  const content = byId("message").value;
  if (!content.trim() && attachments.length === 0) return;
  const [images, texts] = [attachments.filter((file) => file.url), attachments.filter((file) => !file.url)];
  await ask([...conversation.messages, { role: "user", content, attachments: texts, images }]);
  if (byId("message").value === content) byId("message").value = "";
  setAttachments([]);
});
// A phone has no Shift+Enter.
byId("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  if (!conversation.pending && !isSaving) document.forms[0].requestSubmit();
};
byId("new").onclick = reporting(() => show({ messages: [] }));
byId("key").onchange = reporting(() => (conversation.id ? listConversations() : openFromAddress()));
addEventListener("hashchange", reporting(openFromAddress));
reporting(openFromAddress)();

