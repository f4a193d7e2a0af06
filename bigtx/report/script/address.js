// UI state is stored in the URL fragment, so links, history navigation and reloads restore the view.

const watchers = [];
const getParameter = (key) => new URLSearchParams(location.hash.slice(1)).get(key) ?? "";

function buildFragment(changes) {
  const parts = new URLSearchParams(location.hash.includes("=") ? location.hash.slice(1) : "");
  for (const [key, value] of Object.entries(changes)) value === "" ? parts.delete(key) : parts.set(key, value);
  return `#${parts}`;
}

/** Apply `changes` to the fragment. `replaceHistory` replaces the current history entry. */
function navigate(changes, replaceHistory = false) {
  history[replaceHistory ? "replaceState" : "pushState"](null, "", buildFragment(changes));
  notifyWatchers();
}

function createLink(name, changes, ...children) {
  const element = assignProperties(createElement(name, ...children), { href: buildFragment(changes) });
  element.onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    navigate(changes);
  };
  return element;
}

/** Call `draw` on load and when one of `keys` changes. Other elements keep their focus. */
function watchParameters(keys, draw) {
  watchers.push({ keys, draw });
}

function notifyWatchers() {
  for (const watcher of watchers) {
    const state = JSON.stringify(watcher.keys.map(getParameter));
    if (state === watcher.drawn) continue;
    watcher.drawn = state;
    watcher.draw();
  }
}

/** Bind `input` to the fragment parameter `key`. Only the first keystroke adds a history entry. */
function bindInput(input, key) {
  input.oninput = () => navigate({ [key]: input.value }, getParameter(key) !== "");
  watchParameters([key], () => input.value !== getParameter(key) && (input.value = getParameter(key)));
}

function focusSection(section) {
  section.scrollIntoView();
  section.focus({ preventScroll: true });
}

function initializePage() {
  for (const anchor of document.querySelectorAll("nav a")) {
    anchor.onclick = (event) => {
      event.preventDefault();
      focusSection(document.getElementById(anchor.hash.slice(1)));
    };
  }
  addEventListener("popstate", notifyWatchers);
  notifyWatchers();
  const filledInput = [...document.querySelectorAll("input, select")].find((input) => input.value);
  (filledInput?.closest("section") ?? (getParameter("group") ? document.getElementById("map") : null))?.scrollIntoView();
}
