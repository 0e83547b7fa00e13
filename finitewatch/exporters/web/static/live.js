// Fetches the page again, and replaces the `data-live` elements that have changed.

const PAUSE_MS = 2000;
const TIMEOUT_MS = 15000;

function hasSelection(part) {
  const selection = document.getSelection();
  return !selection.isCollapsed && part.contains(selection.anchorNode);
}

function replace(part, fresh) {
  const focused = part.contains(document.activeElement) && document.activeElement.href;
  const scrolled = part.querySelector(".scroll")?.scrollLeft;
  part.replaceChildren(...fresh.childNodes);
  part.querySelector(".scroll")?.scrollTo(scrolled ?? 0, 0);
  if (focused) [...part.querySelectorAll("a")].find((a) => a.href === focused)?.focus({ preventScroll: true });
}

async function refresh() {
  const asked = location.href;
  // fetch refuses a URL that has a user and password, so leave them out.
  const url = location.origin + location.pathname + location.search;
  const response = await fetch(url, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (!response.ok && response.status !== 404) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (asked !== location.href) return;
  document.title = page.title;
  for (const part of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(part.id);
    if (fresh && fresh.innerHTML !== part.innerHTML && !hasSelection(part)) replace(part, fresh);
    if (!fresh?.hasAttribute("data-live")) part.removeAttribute("data-live"); // the job has expired
  }
}

async function tryRefresh() {
  const failed = await refresh().then(() => false, () => true);
  document.getElementById("offline").hidden = !failed;
}

document.querySelector("input[name=find]")?.addEventListener("input", ({ target }) => {
  history.replaceState(null, "", target.value ? `?find=${encodeURIComponent(target.value)}` : "./");
  tryRefresh();
});

while (document.querySelector("[data-live]")) {
  await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));
  if (!document.hidden) await tryRefresh();
}
