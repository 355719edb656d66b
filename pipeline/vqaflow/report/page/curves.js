// The training curves of the selected methods. Each method has one colour and marker, and each loss term one dash style.

const COLOURS = ["#2f8fd0", "#e2701d", "#14a67c", "#cc79a7", "#b8960a", "#8d7be0", "#8a949e"];
const MARKERS = ["circle", "square", "diamond", "triangle-up", "x", "star"];
const DASHES = ["solid", "dash", "dot", "dashdot", "longdash", "longdashdot"];
const LOSS_TERMS = [...new Set(data.curves.flatMap((method) => Object.keys(method.losses)))];

// Plotly interprets some HTML tags, $...$, and %{...} in a hover template.
const escapeForPlotly = (text) => text.replace(/[&<>%$]/g, (character) => `&#${character.charCodeAt(0)};`);

async function loadPlotly() {
  const compressed = Uint8Array.from(atob(findElement("#plotly").textContent), (character) => character.charCodeAt(0));
  const source = await new Response(new Blob([compressed]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
  document.head.append(createElement("script", { textContent: source }));
}

// A curve has `values` by epoch. Its `term` names a loss term, and is undefined for the hold-out accuracy.
function createTrace({ method, values, term }) {
  const index = data.curves.indexOf(method);
  const color = COLOURS[index % COLOURS.length];
  return {
    name: escapeForPlotly(term ? `${method.name}: ${term}` : method.name),
    x: Object.keys(values).map(Number),
    y: Object.values(values),
    text: Object.keys(values).map((epoch) => escapeForPlotly(method.objectives[epoch])),
    hovertemplate: "%{y} in epoch %{x} (%{text})<br>%{fullData.name}<extra></extra>",
    mode: "lines+markers",
    line: { color, dash: DASHES[term ? LOSS_TERMS.indexOf(term) % DASHES.length : 0] },
    marker: { color, size: 7, symbol: MARKERS[index % MARKERS.length] },
  };
}

function drawChart(elementId, curves) {
  const getColour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);
  const axis = { gridcolor: getColour("border"), zeroline: false, automargin: true, fixedrange: true };
  const lastEpoch = Math.max(1, ...curves.flatMap(({ values }) => Object.keys(values)));
  const placeholder = { text: "None was recorded for these methods.", showarrow: false, xref: "paper", yref: "paper" };
  const layout = {
    height: 330 + 20 * curves.length,
    margin: { t: 10, r: 10, b: 40, l: 40 },
    font: { color: getColour("text"), family: "system-ui, sans-serif" },
    paper_bgcolor: getColour("background"),
    plot_bgcolor: getColour("background"),
    xaxis: { ...axis, title: { text: "Epoch" }, dtick: Math.ceil(lastEpoch / 10), visible: curves.length > 0 },
    yaxis: { ...axis, visible: curves.length > 0 },
    showlegend: true,
    legend: { x: 0, y: 0, yref: "container", yanchor: "bottom", maxheight: 1, itemwidth: 45 },
    annotations: curves.length ? [] : [placeholder],
  };
  Plotly.react(elementId, curves.map(createTrace), layout, { displayModeBar: false, responsive: true });
}

function renderValueTable(curves) {
  const epochs = [...new Set(curves.flatMap(({ values }) => Object.keys(values)))].sort((a, b) => a - b);
  const createRow = (cellTag, label, values) => {
    const cells = values.map((value) => createElement(cellTag, {}, String(value)));
    return createElement("tr", {}, createElement("th", { className: "label" }, label), ...cells);
  };
  const rows = curves.map(({ method, values, term }) =>
    createRow("td", `${method.name}: ${term ? `${term} loss` : "hold-out accuracy"}`, epochs.map((epoch) => values[epoch] ?? "–")),
  );
  const header = createElement("thead", {}, createRow("th", "Epoch", epochs));
  findElement("#curve-values").replaceChildren(header, createElement("tbody", {}, ...rows));
}

function renderCurves() {
  const names = state.overlay ?? data.curves.slice(0, 2).map(({ name }) => name);
  for (const checkbox of document.querySelectorAll("#curves input")) checkbox.checked = names.includes(checkbox.value);
  const methods = data.curves.filter(({ name }) => names.includes(name));
  const terms = LOSS_TERMS.filter((term) => methods.some(({ losses }) => term in losses));
  const termOptions = [["", "every term"], ...terms.map((term) => [term, term])];
  const selectedTerm = fillSelect(findElement("#curves select"), termOptions, state.term);
  const accuracies = methods.map((method) => ({ method, values: method.accuracy })).filter(({ values }) => Object.keys(values).length);
  const losses = methods
    .flatMap((method) => Object.entries(method.losses).map(([term, values]) => ({ method, values, term })))
    .filter(({ term }) => !selectedTerm || term === selectedTerm);
  renderValueTable([...accuracies, ...losses]);
  if (window.Plotly) {
    drawChart("accuracy-chart", accuracies);
    drawChart("loss-chart", losses);
  }
}

if (data.curves.length) {
  const createCheckbox = ({ name }) => createElement("label", {}, createElement("input", { type: "checkbox", value: name }), ` ${name}`);
  findElement("#curves fieldset").append(...data.curves.map(createCheckbox));
  findElement("#curves").onchange = () => {
    const overlay = [...document.querySelectorAll("#curves input:checked")].map(({ value }) => value);
    updateState({ overlay, term: findElement("#curves select").value });
    renderCurves();
  };
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", renderCurves);
  // Plotly is loaded only when the section comes near the viewport.
  const observer = new IntersectionObserver(
    async (entries) => {
      if (!entries.some((entry) => entry.isIntersecting)) return;
      observer.disconnect();
      await loadPlotly();
      renderCurves();
    },
    { rootMargin: "800px" },
  );
  observer.observe(findElement("#curves"));
  renderCurves();
}
