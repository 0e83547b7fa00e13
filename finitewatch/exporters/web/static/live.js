// Fetches the page again, and changes only what differs in its `data-live` elements.
// Untouched nodes keep the selection, the focus and their scroll position.

const TIMEOUT_MS = 15000;
const TYPING_MS = 150;

const main = document.querySelector("main");
const form = document.querySelector("form[role=search]");

const keyOf = (node) => node.dataset?.key;

function updateAttributes(old, fresh) {
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
}

// A child with `data-key` is matched by that, and any other by its position among those without.
function updateChildren(old, fresh) {
  const keyed = new Map([...old.children].filter(keyOf).map((node) => [keyOf(node), node]));
  const others = [...old.childNodes].filter((node) => !keyOf(node));
  const wanted = [...fresh.childNodes].map((node) => {
    const match = keyOf(node) ? keyed.get(keyOf(node)) : others.shift();
    return match?.nodeName === node.nodeName ? update(match, node) : node;
  });
  const kept = new Set(wanted);
  for (const node of [...old.childNodes]) if (!kept.has(node)) node.remove();
  // Moving a node would end a selection in it, so the others move around that one.
  const selection = document.getSelection();
  const selected = selection.isCollapsed ? null : wanted.find((node) => node.contains(selection.anchorNode));
  let next = null;
  for (const node of wanted.reverse()) {
    if (node !== selected && (node.parentNode !== old || node.nextSibling !== next)) old.insertBefore(node, next);
    next = node;
  }
}

function update(old, fresh) {
  if (old.isEqualNode(fresh)) return old;
  if (old.nodeType !== Node.ELEMENT_NODE) return fresh;
  updateAttributes(old, fresh);
  updateChildren(old, fresh);
  return old;
}

async function refresh() {
  const asked = location.search;
  // fetch refuses a URL that has a user and password, so leave them out.
  const url = `${location.origin}${location.pathname}${asked ? `${asked}&` : "?"}poll`;
  const response = await fetch(url, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (asked !== location.search) return;
  const { dataset } = page.querySelector("main");
  if (dataset.page !== main.dataset.page) return location.reload();
  document.title = page.title;
  main.dataset.pause = dataset.pause;
  for (const part of document.querySelectorAll("[data-live]")) update(part, page.getElementById(part.id));
}

async function tryRefresh() {
  const failed = await refresh().then(() => false, () => true);
  document.getElementById("offline").hidden = !failed;
}

let typing;
form?.addEventListener("input", () => {
  const given = [...new FormData(form)].map(([name, value]) => [name, value.trim()]).filter(([, value]) => value);
  history.replaceState(null, "", `?${new URLSearchParams(given)}`);
  clearTimeout(typing);
  typing = setTimeout(tryRefresh, TYPING_MS);
});

while (main.dataset.pause) {
  await new Promise((resolve) => setTimeout(resolve, 1000 * main.dataset.pause));
  if (!document.hidden) await tryRefresh();
}
