// The card of one sample question, with the answers and heatmaps of two methods.

const MAX_DIMMING = 0.62; // for a region of weight 0; equals 1 - MIN_BRIGHTNESS in heatmap.py

function createOutcomeLabel(score) {
  if (score === 1) return createElement("b", { className: "correct" }, "✓ Right");
  if (score === 0) return createElement("b", { className: "incorrect" }, "✗ Wrong");
  return createElement("b", { className: "partial" }, "◐ Partly right");
}

function createBar(fraction) {
  const fill = createElement("span");
  fill.style.width = `${100 * fraction}%`;
  return createElement("span", { className: "bar" }, fill);
}

// `boxes` are in thousandths of the image's width and height. Without a `heatmap`, the image is drawn undimmed.
function drawHeatmap(canvas, image, boxes, heatmap) {
  const { width, height } = Object.assign(canvas, { width: image.width, height: image.height });
  const context = canvas.getContext("2d");
  const drawRegion = (rectangle, brightness) => {
    context.drawImage(image, ...rectangle, ...rectangle);
    context.fillStyle = `rgb(0 0 0 / ${MAX_DIMMING * (1 - brightness)})`;
    context.fillRect(...rectangle);
  };
  drawRegion([0, 0, width, height], heatmap ? 0 : 1);
  const weights = heatmap?.weights ?? [];
  for (const index of [...weights.keys()].sort((a, b) => weights[a] - weights[b])) {
    const [left, top, right, bottom] = boxes[index].map((edge, i) => Math.round((edge * (i % 2 ? height : width)) / 1000));
    drawRegion([left, top, right - left, bottom - top], Math.max(0, weights[index]) / 100);
  }
}

function createHeatmap(imageUrl, boxes, heatmap) {
  const canvas = createElement("canvas", { role: "img", ariaLabel: "The question's image" });
  const image = createElement("img", { onload: () => drawHeatmap(canvas, image, boxes, heatmap), src: imageUrl });
  if (!heatmap) return createElement("div", { className: "heatmap" }, canvas);
  const [left, top, right, bottom] = boxes[heatmap.maxIndex].map((edge) => edge / 10);
  const outline = createElement("div", { className: "max-weight-outline" });
  outline.style.inset = `${top}% ${100 - right}% ${100 - bottom}% ${left}%`;
  return createElement("div", { className: "heatmap" }, canvas, outline);
}

function createPrediction(methodLetter, prediction, question, sample, heatmapType) {
  const topAnswers = prediction.topAnswers.flatMap(([answer, probability]) => [
    createElement("dt", {}, answer),
    createElement("dd", {}, createBar(probability)),
    createElement("dd", {}, `${Math.round(100 * probability)}%`),
  ]);
  const boxes = sample.boxLists[prediction.boxListIndex];
  return createElement(
    "div",
    { className: "prediction" },
    question.imageUrl ? createHeatmap(question.imageUrl, boxes, prediction.heatmaps[heatmapType]) : "",
    createElement("p", {}, `${methodLetter}: `, createOutcomeLabel(prediction.score), `, score ${prediction.score}`),
    createElement("dl", { className: "top-answers" }, ...topAnswers),
  );
}

function createCard(question, predictions, sample, heatmapType) {
  const hasOneVote = question.votes.length === 1 && question.votes[0][1] === 1;
  const votes = question.votes.map(([answer, count]) => (hasOneVote ? `“${answer}”` : `“${answer}” × ${count}`));
  const columns = predictions.map((prediction, i) => createPrediction("AB"[i], prediction, question, sample, heatmapType));
  return createElement(
    "article",
    { className: "card" },
    createElement("h4", {}, question.text),
    createElement("p", { className: "note votes" }, `${hasOneVote ? "Expected" : "Annotators"}: ${votes.join(", ")}`),
    createElement("div", { className: "predictions" }, ...columns),
  );
}
