// The server turns Markdown into HTML. That is parsed where nothing runs or loads, and only these tags are copied.

const MARKDOWN_TAGS = new Set(
  "p h1 h2 h3 h4 h5 h6 ul ol li blockquote hr em strong del code table thead tbody tr th td".split(" "));
const SECONDS_BETWEEN_FORMATS = 0.2;

function copyMarkup(source, target) {
  for (const node of source.childNodes) {
    const tag = node.localName;
    if (node.nodeType === Node.TEXT_NODE) {
      target.append(node.data);
    } else if (tag === "pre") {
      const block = add(target, "div", "code");
      const heading = add(block, "div");
      add(heading, "span", "faint", node.firstChild?.className?.replace("language-", ""));
      addButton(heading, "Copy", (event) => copyText(block.lastChild.textContent, event.target));
      add(add(block, "pre"), "code", "", node.textContent);
    } else if (tag === "a" && /^(https?:\/\/|mailto:)/i.test(node.getAttribute("href"))) {
      const link = { href: node.getAttribute("href"), target: "_blank", rel: "noopener noreferrer" };
      copyMarkup(node, Object.assign(add(target, "a"), link));
    } else if (tag === "img") {
      target.append(node.alt);
    } else if (MARKDOWN_TAGS.has(tag)) {
      const copy = add(target, tag);
      if (tag === "ol") copy.start = node.start;
      if (node.align) copy.style.textAlign = node.align;
      copyMarkup(node, copy);
    } else {
      copyMarkup(node, target);
    }
  }
}

// Text that may grow. It shows as it is wherever it cannot be formatted.
class MarkdownView {
  constructor(parent) {
    Object.assign(this, { element: add(parent, "div", "text plain"), text: "", isFormatting: false });
  }

  async append(text) {
    this.text += text;
    if (this.element.classList.contains("plain")) this.element.append(text);
    if (this.isFormatting) return;
    this.isFormatting = true;
    for (let shown = ""; shown !== this.text; await pause(SECONDS_BETWEEN_FORMATS)) {
      shown = this.text;
      const answer = await callJson("markdown", { body: { text: shown } }).catch(() => null);
      keepingAtEnd(() => (answer ? this.show(answer.html) : this.element.replaceChildren(this.text)));
      this.element.classList.toggle("plain", !answer);
    }
    this.isFormatting = false;
  }

  // Blocks that are unchanged stay, and with them what the user has selected.
  show(html) {
    const template = Object.assign(document.createElement("template"), { innerHTML: html });
    const blocks = document.createElement("div");
    copyMarkup(template.content, blocks);
    const [before, after] = [[...this.element.childNodes], [...blocks.childNodes]];
    let kept = 0;
    while (kept < after.length && after[kept].isEqualNode(before[kept] ?? null)) kept++;
    for (const node of before.slice(kept)) node.remove();
    for (const node of after.slice(kept)) this.element.append(node);
  }
}

