// Helpers for the page's scripts, which are concatenated into one module with this file first.

const data = JSON.parse(document.getElementById("data").textContent);
const findElement = (selector, parent = document) => parent.querySelector(selector);
const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const capitaliseText = (text) => text[0].toUpperCase() + text.slice(1);

// String `children` become text nodes, so that user-provided text is never parsed as markup.
function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// Fill `select` with `options`, which are [value, text] pairs. Select and return `value` if it is one, or else `fallback`.
function fillSelect(select, options, value, fallback = options[0][0]) {
  select.replaceChildren(...options.map(([optionValue, text]) => new Option(text, optionValue)));
  select.value = options.some(([optionValue]) => optionValue === value) ? value : fallback;
  return select.value;
}

// The selections are stored in the history entry, and both the controls and the content are rendered from them.
// The two therefore agree after Back, whichever form values the browser restores.
const state = { ...history.state };

function updateState(changes) {
  history.replaceState(Object.assign(state, changes), "");
}

// A link within the page creates a new history entry, which has no state yet.
addEventListener("hashchange", () => updateState({}));

// Return the first `limit` of `items`, or all if `state[stateKey]` is set. `button` toggles that and calls `render`.
function limitItems(items, limit, noun, button, stateKey, render) {
  button.hidden = items.length <= limit;
  button.textContent = state[stateKey] ? `Show only the first ${limit}` : `Show all ${formatCount(items.length, noun)}`;
  button.onclick = () => {
    updateState({ [stateKey]: !state[stateKey] });
    render();
    if (!state[stateKey]) button.scrollIntoView({ block: "nearest" });
  };
  return state[stateKey] ? items : items.slice(0, limit);
}
