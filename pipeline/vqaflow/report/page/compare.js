// The comparison of two methods, A and B: by question type, and on sample questions. comparison.py builds its data.

const INITIAL_TYPE_COUNT = 15;
const INITIAL_CARD_COUNT = 6;
// Each filter's label, and its predicate on the scores of A and B.
const OUTCOME_FILTERS = {
  all: ["all", () => true],
  b: ["B scores higher", (a, b) => b > a],
  a: ["A scores higher", (a, b) => a > b],
  correct: ["both right", (a, b) => a === 1 && b === 1],
  incorrect: ["both wrong", (a, b) => a === 0 && b === 0],
};
const SORT_KEYS = { size: (group) => -group.size, b: (group) => -group.difference, a: (group) => group.difference };

const findSelect = (name) => findElement(`#compare [name=${name}]`);
const formatAccuracy = (value) => (value === null ? "–" : value.toFixed(1));
const formatDifference = (value) => (value === null ? "–" : `${value < -0.05 ? "−" : "+"}${Math.abs(value).toFixed(1)}`);

function renderTypeTable(comparison, a, b) {
  const groups = comparison.groups.map((group, i) => {
    const accuracies = [a.accuracies[i], b.accuracies[i]];
    return { ...group, accuracies, difference: accuracies.includes(null) ? null : accuracies[1] - accuracies[0] };
  });
  const maxDifference = Math.max(1, ...groups.map((group) => Math.abs(group.difference)));
  const createRow = ({ name, size, accuracies, difference }) => {
    const width = (50 * Math.abs(difference)) / maxDifference;
    const bar = createElement("span");
    Object.assign(bar.style, { width: `${width}%`, marginLeft: `${difference < 0 ? 50 - width : 50}%` });
    const texts = [size.toLocaleString("en"), ...accuracies.map(formatAccuracy), formatDifference(difference)];
    const cells = texts.map((text) => createElement("td", {}, text));
    const label = createElement("th", { scope: "row", className: "label" }, name);
    return createElement("tr", {}, label, ...cells, createElement("td", { className: "chart" }, bar));
  };
  const order = state.order ?? "size";
  findSelect("order").value = order;
  const types = groups.filter((group) => group.isQuestionType).sort((x, y) => SORT_KEYS[order](x) - SORT_KEYS[order](y));
  findElement("#by-type .totals").replaceChildren(...groups.filter((group) => !group.isQuestionType).map(createRow));
  const button = findElement("#all-types");
  const visibleTypes = limitItems(types, INITIAL_TYPE_COUNT, "question type", button, "allTypes", renderComparison);
  findElement("#by-type .types").replaceChildren(...visibleTypes.map(createRow));
  findElement("#by-type-note").textContent =
    "Accuracy in percent, by the measure of scores.csv. " +
    `A is the mean of ${formatCount(a.seedCount, "finished run")}, and B of ${b.seedCount}. ` +
    "On a type with few questions, a difference is mostly noise." +
    (comparison.omittedTypeCount ? ` ${comparison.omittedTypeCount} less frequent types are omitted.` : "");
}

function renderCards({ sample }, a, b) {
  findElement("#examples").hidden = !(a.predictions && b.predictions);
  if (findElement("#examples").hidden) return;
  const cases = sample.questions.map((question, i) => ({ question, predictions: [a.predictions[i], b.predictions[i]] }));
  const filterCases = (predicate) => cases.filter(({ predictions }) => predicate(...predictions.map(({ score }) => score)));
  const options = Object.entries(OUTCOME_FILTERS).map(([key, [label, predicate]]) => [key, `${label} (${filterCases(predicate).length})`]);
  const [, predicate] = OUTCOME_FILTERS[fillSelect(findSelect("outcome"), options, state.outcome)];
  const heatmapType = state.heatmap ?? "attention";
  findSelect("heatmap").value = heatmapType;
  const button = findElement("#all-cases");
  const visibleCases = limitItems(filterCases(predicate), INITIAL_CARD_COUNT, "question", button, "allCases", renderComparison);
  const cards = visibleCases.map(({ question, predictions }) => createCard(question, predictions, sample, heatmapType));
  findElement("#cases").replaceChildren(...cards);
  const hasImages = sample.questions.some((question) => question.imageUrl);
  findSelect("heatmap").parentElement.hidden = !hasImages;
  findElement("#cases-note").textContent =
    `A random sample of ${cases.length} test questions. A is ${a.name}, seed ${a.seed}. B is ${b.name}, seed ${b.seed}. ` +
    "Each gives its three most probable answers, and the first is scored from 0 to 1. " +
    (hasImages
      ? "Brighter regions have larger weights, and the one with the largest is outlined. A blind model has no heatmap."
      : "No images were available.");
}

function renderComparison() {
  const setOptions = data.comparisons.map(({ name }, i) => [String(i), capitaliseText(name)]);
  const comparison = data.comparisons[fillSelect(findSelect("questions"), setOptions, state.questions)];
  const methodOptions = comparison.methods.map(({ name }) => [name, name]);
  const selectMethod = (letter, fallbackMethod) => {
    const name = fillSelect(findSelect(letter), methodOptions, state[letter], fallbackMethod.name);
    return comparison.methods.find((method) => method.name === name);
  };
  const [first, second = first] = comparison.methods;
  const [a, b] = [selectMethod("a", first), selectMethod("b", second)];
  renderTypeTable(comparison, a, b);
  renderCards(comparison, a, b);
}

if (data.comparisons.length) {
  findElement("#compare").onchange = ({ target }) => {
    updateState({ [target.name]: target.value });
    renderComparison();
  };
  renderComparison();
}
