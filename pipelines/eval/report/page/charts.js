// Training curves. The pointer or the arrow keys select the step whose values the legend shows.

const CHART = { width: 300, height: 150, left: 44, right: 290, top: 8, bottom: 130 };
const tickFormat = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const formatValue = (value) =>
  value && Math.abs(value) < 0.001 ? Number(value.toPrecision(3)).toExponential() : tickFormat.format(value);

function listTicks(low, high, minInterval = 0) {
  const interval = Math.max(roundDownToTick((high - low) / 2.5), minInterval);
  const first = Math.ceil(low / interval);
  return Array.from({ length: Math.floor(high / interval) - first + 1 }, (_, index) => (first + index) * interval);
}

function createChart({ title, series }, { steps: stepCount, bestStep }) {
  const points = series.flatMap((entry) => entry.points);
  const steps = [...new Set(points.map(([step]) => step))].sort((a, b) => a - b);
  const values = points.map(([, value]) => value);
  const low = Math.min(0, ...values);
  const high = Math.max(0, ...values) * 1.05 || 1;
  const scaleX = (step) => CHART.left + (step / stepCount) * (CHART.right - CHART.left);
  const scaleY = (value) => CHART.bottom - ((value - low) / (high - low)) * (CHART.bottom - CHART.top);
  const createRule = (name, step) =>
    createElement("line", { class: name, x1: scaleX(step), x2: scaleX(step), y1: CHART.top, y2: CHART.bottom });
  const getClass = ({ split, isBaseline }) => `series ${split}${isBaseline ? " baseline" : ""}`;

  const plot = createElement("svg", { viewBox: `0 0 ${CHART.width} ${CHART.height}`, tabindex: 0, role: "img", "aria-label": title });
  for (const value of listTicks(low, high)) {
    const y = scaleY(value);
    plot.append(
      createElement("line", { class: "grid", x1: CHART.left, x2: CHART.right, y1: y, y2: y }),
      createElement("text", { x: CHART.left - 5, y: y + 3, "text-anchor": "end" }, formatValue(value)),
    );
  }
  for (const step of listTicks(0, stepCount, 1)) {
    plot.append(createElement("text", { x: scaleX(step), y: CHART.height - 6, "text-anchor": "middle" }, formatValue(step)));
  }
  if (bestStep !== null) plot.append(createRule("best", bestStep));
  for (const entry of series) {
    const coordinates = entry.points.map(([step, value]) => [scaleX(step), scaleY(value)]);
    const markers = coordinates.length > 20 ? [] : coordinates.map((point) => createCircle("marker", point, 2));
    const line = createElement("polyline", { points: coordinates.join(" ") });
    plot.append(createElement("g", { class: getClass(entry) }, line, ...markers));
  }
  const cursor = plot.appendChild(createElement("g"));
  const stepLabel = createElement("span", { class: "note" });
  const legend = createElement("div", { class: "chart-legend" });

  let selectedIndex;
  function selectStep(index) {
    selectedIndex = Math.max(0, Math.min(index, steps.length - 1));
    const step = steps[selectedIndex];
    cursor.replaceChildren(createRule("cursor", step));
    stepLabel.textContent = `step ${step.toLocaleString("en")}`;
    const items = series.map((entry) => {
      const point = entry.points.findLast(([pointStep]) => pointStep <= step);
      const label = entry.isBaseline ? `${entry.split} copy` : entry.split;
      return createElement("span", { class: getClass(entry) }, `${label} ${point ? formatValue(point[1]) : "–"}`);
    });
    legend.replaceChildren(...items);
  }
  plot.onpointermove = ({ clientX }) => {
    const bounds = plot.getBoundingClientRect();
    const distances = steps.map((step) => Math.abs(scaleX(step) - ((clientX - bounds.left) / bounds.width) * CHART.width));
    selectStep(distances.indexOf(Math.min(...distances)));
  };
  plot.onpointerleave = () => selectStep(Infinity);
  plot.onkeydown = (event) => {
    const offset = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity }[event.key];
    if (!offset || event.altKey || event.metaKey) return;
    event.preventDefault();
    selectStep(selectedIndex + offset);
  };
  selectStep(Infinity);
  return createElement("figure", {}, createElement("figcaption", {}, title, stepLabel), plot, legend);
}

for (const training of content.trainings) {
  const createGrid = (charts) => createElement("div", { class: "charts" }, ...charts.map((chart) => createChart(chart, training)));
  const note = training.bestStep === null ? "" : `The green line marks the best checkpoint, at step ${training.bestStep}.`;
  const otherCharts = training.charts.filter((chart) => !chart.primary);
  $("#curves")?.append(
    createElement("h3", {}, training.name, createElement("span", { class: "note" }, note)),
    createGrid(training.charts.filter((chart) => chart.primary)),
    createElement("details", {}, createElement("summary", {}, `${otherCharts.length} more curves`), createGrid(otherCharts)),
  );
}
