// Text files and pictures that go with the next message.

const MOST_ATTACHMENT_BYTES = 8e6;
const MOST_PICTURE_BYTES = 30e6;
let attachments = []; // A picture has a url in place of the text.

function setAttachments(files) {
  attachments = files;
  byId("attached").replaceChildren();
  for (const file of files) {
    const remove = () => setAttachments(attachments.filter((other) => other !== file));
    const entry = add(byId("attached"), "span", "faint", file.name);
    if (file.url) entry.prepend(addPicture(entry, file));
    addButton(entry, "×", remove).setAttribute("aria-label", `Remove ${file.name}`);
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

// The server reads it, and names what it cannot.
function urlOf(file) {
  if (file.size > MOST_PICTURE_BYTES) throw new Error(`${file.name} is larger than 30 MB; scale it down`);
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: () => reject(reader.error) });
    reader.readAsDataURL(file);
  });
}

async function attach(files) {
  for (const file of files) {
    const isPicture = file.type.startsWith("image/") && file.type !== "image/svg+xml";
    const content = isPicture ? { url: await urlOf(file) } : { text: await textOf(file) };
    setAttachments([...attachments, { name: file.name, ...content }]);
  }
}

byId("attach").onclick = () => byId("files").click();
byId("files").onchange = reporting(() => attach([...byId("files").files]).finally(() => (byId("files").value = "")));
// Office programs copy text together with a picture of it.
addEventListener("paste", reporting((event) => {
  if (event.clipboardData.files.length === 0 || event.clipboardData.types.includes("text/rtf")) return;
  event.preventDefault();
  return attach([...event.clipboardData.files]);
}));
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", reporting((event) => {
  if (event.dataTransfer.files.length > 0) event.preventDefault();
  return attach([...event.dataTransfer.files]);
}));

