// Text files that go with the next message.

const MOST_ATTACHMENT_BYTES = 8e6;
let attachments = [];

function setAttachments(files) {
  attachments = files;
  byId("attached").replaceChildren();
  for (const file of files) {
    const remove = () => setAttachments(attachments.filter((other) => other !== file));
    addButton(add(byId("attached"), "span", "faint", file.name), "×", remove).setAttribute("aria-label", `Remove ${file.name}`);
  }
}

async function textOf(file) {
  if (file.size > MOST_ATTACHMENT_BYTES) throw new Error(`${file.name} is larger than 8 MB; attach a part of it`);
  const bytes = new Uint8Array(await file.arrayBuffer());
  const encoding = { "255,254": "utf-16le", "254,255": "utf-16be" }[bytes.subarray(0, 2).join()] ?? "utf-8";
  try {
    const text = new TextDecoder(encoding, { fatal: true }).decode(bytes);
    if (!text.includes("\0")) return text.replaceAll("\r\n", "\n");
  } catch {
    // The message below covers both.
  }
  throw new Error(`${file.name} is not text in UTF-8 or UTF-16; save it as UTF-8 text`);
}

async function attach(files) {
  for (const file of files) {
    const text = await textOf(file);
    setAttachments([...attachments, { name: file.name, text }]);
  }
}

byId("attach").onclick = () => byId("files").click();
byId("files").onchange = reporting(() => attach([...byId("files").files]).finally(() => (byId("files").value = "")));
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", reporting((event) => {
  if (event.dataTransfer.files.length > 0) event.preventDefault();
  return attach([...event.dataTransfer.files]);
}));

