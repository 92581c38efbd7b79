// What every part of the page uses.

const byId = (id) => document.getElementById(id);
const pause = (seconds) => new Promise((resolve) => setTimeout(resolve, 1000 * seconds));

// All text enters the page here or through append(), and so never as markup.
function add(parent, tag, className = "", text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

function showProblem(text = "") {
  Object.assign(byId("problem"), { textContent: text, hidden: !text });
}

// A handler whose failure the user is shown.
const reporting = (action) => async (event) => {
  try {
    showProblem();
    await action(event);
  } catch (error) {
    showProblem(error.message);
    showPanel();
  }
};

function addButton(parent, text, action, className = "small") {
  return Object.assign(add(parent, "button", className, text), { type: "button", onclick: reporting(action) });
}

// On a narrow screen. Without a name it is the chat.
function showPanel(name) {
  if (name) document.body.dataset.panel = name;
  else delete document.body.dataset.panel;
  for (const tab of byId("tabs").children) tab.setAttribute("aria-pressed", tab.dataset.panel === name);
}
for (const tab of byId("tabs").children)
  tab.onclick = () => showPanel(document.body.dataset.panel === tab.dataset.panel ? undefined : tab.dataset.panel);

// These two last for as long as the tab does.
for (const id of ["key", "message"]) {
  byId(id).value = sessionStorage.getItem(id) ?? "";
  addEventListener("pagehide", () => sessionStorage.setItem(id, byId(id).value));
}

async function call(path, { body, method = body ? "POST" : "GET", signal, anyStatus } = {}) {
  const headers = { "Content-Type": "application/json" };
  if (byId("key").value) headers.Authorization = `Bearer ${byId("key").value}`;
  const response = await fetch(path, { method, headers, signal, body: body && JSON.stringify(body) });
  if (response.status === 401) byId("lock").hidden = false;
  if (response.ok || anyStatus) return response;
  throw Object.assign(new Error((await response.json()).error.message), { status: response.status });
}

const callJson = async (path, options) => (await call(path, options)).json();

function duration(seconds) {
  if (seconds < 90) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

// Browsers offer the newer call only to https and localhost, and a phone reaches the server by neither.
async function copyText(text, button) {
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(text);
  } else {
    const field = add(document.body, "textarea", "", text);
    field.select();
    document.execCommand("copy");
    field.remove();
  }
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

