// Draws a job's roofline. Text from a job goes only into text nodes, so it cannot inject markup.

const PAUSE_MS = 5000;
const NARROW = 560; // pixels; a narrower plot has its roofs' labels inside
const LABEL_WIDTH = 170;
const FRAME = { left: 84, right: 0, top: 12, bottom: 0 };
const MAX_DRAWN = 500; // kernels, besides the chosen one
const LISTED = 1000; // kernels, until all are asked for
const LABEL_HEIGHT = 14;
const PREFIXES = ["", "k", "M", "G", "T", "P", "E"];

const section = document.getElementById("roofline");
const svg = section.querySelector("svg");
const part = (name) => section.querySelector(`[data-part=${name}]`);
const view = { hiddenLevels: new Set(), zoom: null, chosen: null, listed: LISTED };
let data, axes, drag;

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const shape = (tag, attributes, ...children) => fill(document.createElementNS(svg.namespaceURI, tag), attributes, children);

const rounded = (value) => Number(value.toPrecision(3));
const plain = (value) => (value >= 1e-4 && value < 1e7 ? String(rounded(value)) : rounded(value).toExponential());

function scaled(value, unit) {
  const step = Math.floor(Math.log10(rounded(value)) / 3);
  return step in PREFIXES ? `${rounded(value / 1000 ** step)} ${PREFIXES[step]}${unit}` : `${plain(value)} ${unit}`;
}

// Positions are base-10 logarithms from here on, so that no product can overflow.
function axis([low, high], from, to) {
  const room = Math.min(9, Math.abs(to - from) / 44); // in ticks
  const stride = Math.ceil((high - low) / room);
  const marks = 3 * (high - low) < room ? [1, 2, 5] : [1];
  let ticks = [];
  for (let power = Math.floor(low); power <= high; power += stride) {
    ticks.push(...marks.map((mark) => power + Math.log10(mark)));
  }
  ticks = ticks.filter((tick) => low <= tick && tick <= high);
  return {
    low,
    high,
    ticks: ticks.length > 1 ? ticks : [0.1, 0.5, 0.9].map((share) => low + share * (high - low)),
    at: (power) => from + ((power - low) / (high - low)) * (to - from),
    power: (pixel) => low + ((pixel - from) / (to - from)) * (high - low),
  };
}

const hasPoint = (kernel) => Object.keys(kernel.intensity).length > 0;

function scene() {
  const logs = (entries) => entries.map(([name, value]) => [name, Math.log10(value)]);
  const shown = (byLevel) => Object.entries(byLevel).filter(([level]) => !view.hiddenLevels.has(level));
  const drawn = data.kernels.filter(hasPoint).filter((kernel, index) => index < MAX_DRAWN || kernel.key === view.chosen);
  const points = drawn.flatMap((kernel) =>
    logs(shown(kernel.intensity)).map(([level, x]) => ({ kernel, level, x, y: Math.log10(kernel.rate) })),
  );
  const used = new Set(points.map((point) => point.level));
  const slopes = logs(shown(data.bandwidth)).filter(([level]) => used.has(level));
  const peaks = logs(Object.entries(data.compute)).sort((a, b) => b[1] - a[1]);
  return { points, slopes, peaks };
}

function extent({ points, slopes, peaks }) {
  const around = (values) => (values.length ? [Math.min(...values) - 0.4, Math.max(...values) + 0.4] : [0, 2]);
  const ridges = peaks.length ? slopes.map(([, slope]) => peaks[0][1] - slope) : [];
  return {
    x: around([...points.map((point) => point.x), ...ridges]),
    y: around([...points.map((point) => point.y), ...peaks.map(([, peak]) => peak)]),
  };
}

function grid({ x, y }) {
  const { left, right, top, bottom } = FRAME;
  return [
    ...x.ticks.flatMap((tick) => [
      shape("line", { class: "grid", x1: x.at(tick), x2: x.at(tick), y1: top, y2: bottom }),
      shape("text", { class: "below", x: x.at(tick), y: bottom + 16 }, plain(10 ** tick)),
    ]),
    ...y.ticks.flatMap((tick) => [
      shape("line", { class: "grid", x1: left, x2: right, y1: y.at(tick), y2: y.at(tick) }),
      shape("text", { class: "before", x: left - 6, y: y.at(tick) + 4 }, scaled(10 ** tick, "FLOP/s")),
    ]),
    shape("text", { class: "below", x: (left + right) / 2, y: bottom + 36 }, "Arithmetic intensity (FLOP/byte)"),
  ];
}

function roofs({ slopes, peaks }, { x, y }) {
  const line = (look, name, x1, y1, x2, y2) => shape("line", { class: `roof ${look}`, "data-roof": name, x1: x.at(x1), y1: y.at(y1), x2: x.at(x2), y2: y.at(y2) });
  const steepest = Math.max(...slopes.map(([, slope]) => slope));
  return [
    ...slopes.map(([level, slope]) => {
      const end = peaks.length ? peaks[0][1] - slope : x.high;
      return line(level, level, Math.min(x.low, end), Math.min(x.low, end) + slope, end, end + slope);
    }),
    ...peaks.map(([name, peak]) => line("peak", name, slopes.length ? Math.min(peak - steepest, x.high) : x.low, peak, x.high, peak)),
  ];
}

function peakLabels({ peaks }, { y }, isInside) {
  let lowest = 0;
  // Inside the plot, labels would cover the points, so only the roofs in use get one.
  const used = new Set(data.kernels.flatMap((kernel) => [kernel.roof, kernel.precision]));
  return peaks
    .filter(([name], index) => !isInside || !index || used.has(name))
    .filter(([, peak]) => y.low <= peak && peak <= y.high)
    .map(([name, peak]) => {
      lowest = Math.max(lowest + LABEL_HEIGHT, y.at(peak) + (isInside ? -4 : 4));
      const place = isInside ? { class: "before", x: FRAME.right - 4 } : { x: FRAME.right + 6 };
      return shape("text", { ...place, y: lowest }, `${name} ${scaled(10 ** peak, "FLOP/s")}`);
    });
}

const isFound = (kernel) => kernel.name.toLowerCase().includes(part("find").value.trim().toLowerCase());

function choosable(element, kernel) {
  element.kernel = kernel;
  for (const event of ["pointerenter", "focus", "click"]) element.addEventListener(event, () => choose(kernel.key));
  return element;
}

function dots({ points }, { x, y }) {
  // Levels often move the same bytes, so each level's dot is smaller than the previous level's.
  const levels = Object.keys(data.levels);
  const radius = (point) => (4.5 + 8 * Math.sqrt(point.kernel.share)) * 0.7 ** levels.indexOf(point.level);
  return points
    .toSorted((a, b) => radius(b) - radius(a))
    .map((point) => {
      const marks = `dot ${point.level}${point.kernel.above.includes(point.level) ? " above" : ""}${isFound(point.kernel) ? "" : " dimmed"}`;
      return choosable(shape("circle", { class: marks, cx: x.at(point.x), cy: y.at(point.y), r: radius(point) }), point.kernel);
    });
}

function choose(key) {
  const kernel = data.kernels.find((each) => each.key === key);
  const isUndrawn = kernel && key !== view.chosen && hasPoint(kernel) && ![...svg.querySelectorAll(".dot")].some((dot) => dot.kernel === kernel);
  view.chosen = key;
  if (isUndrawn) return draw();
  for (const each of section.querySelectorAll(".dot, tbody tr")) each.classList.toggle("chosen", each.kernel.key === key);
  const roof = (kernel ?? data.kernels[0])?.roof;
  for (const each of svg.querySelectorAll(".roof")) each.classList.toggle("applies", each.dataset.roof === roof);
  if (!kernel) return part("detail").replaceChildren(html("span", { class: "faint" }, "Point at or tap a kernel for its figures and its roof. A larger dot takes more of the time."));
  const intensities = Object.entries(kernel.intensity).map(([level, value]) => `${plain(value)} at ${data.levels[level]}`);
  part("detail").replaceChildren(
    html("code", {}, kernel.name),
    html("br", {}),
    kernel.facts + (intensities.length ? ` FLOP/byte: ${intensities.join(", ")}.` : ""),
    html("span", { class: "caution" }, kernel.above.length ? " It is above its roof." : ""),
  );
}

function list() {
  const row = ({ cells: [name, ...others] }) => html("tr", { tabindex: 0 }, html("td", {}, html("code", {}, name)), ...others.map((text) => html("td", {}, text)));
  const found = data.kernels.filter(isFound);
  part("all").hidden = found.length <= view.listed;
  part("kernels").replaceChildren(...found.slice(0, view.listed).map((kernel) => choosable(row(kernel), kernel)));
  draw();
}

function levelSwitch([level, name]) {
  const box = html("input", { type: "checkbox", value: level });
  box.checked = !view.hiddenLevels.has(level);
  box.addEventListener("change", () => {
    view.hiddenLevels[box.checked ? "delete" : "add"](level);
    draw();
  });
  const rate = level in data.bandwidth ? ` ${scaled(data.bandwidth[level], "B/s")}` : "";
  return html("label", {}, box, html("i", { class: level }), name + rate);
}

function draw() {
  const now = scene();
  // One unit is one pixel, so that text keeps its size on a phone.
  const width = svg.clientWidth || NARROW;
  const height = Math.min(440, Math.max(320, width));
  const isNarrow = width < NARROW;
  svg.setAttribute("viewBox", `0 0 ${width} ${height}`);
  FRAME.right = width - (now.peaks.length && !isNarrow ? LABEL_WIDTH : 14);
  FRAME.bottom = height - 44;
  const { left, right, top, bottom } = FRAME;
  const range = view.zoom ?? extent(now);
  const frame = { x: left, y: top, width: right - left, height: bottom - top };
  axes = { x: axis(range.x, left, right), y: axis(range.y, bottom, top) };
  svg.replaceChildren(
    shape("clipPath", { id: "frame" }, shape("rect", frame)),
    ...grid(axes),
    shape("rect", { class: "frame", ...frame }),
    ...peakLabels(now, axes, isNarrow),
    shape("g", { "clip-path": "url(#frame)" }, ...roofs(now, axes), ...dots(now, axes)),
  );
  part("reset").hidden = !view.zoom;
  choose(view.chosen);
}

function show(fresh) {
  data = fresh;
  const used = ([level]) => data.kernels.some((kernel) => level in kernel.intensity);
  part("summary").textContent = data.summary;
  part("list").hidden = !data.kernels.length;
  part("empty").hidden = data.kernels.some(hasPoint);
  part("plot").hidden = !part("empty").hidden;
  part("empty").textContent = data.launches
    ? "No kernel has a time, FLOPs and bytes, which a point needs."
    : "This job has sent no kernel records.";
  part("notes").replaceChildren(...(data.launches ? [data.notes, ...data.excluded] : []).map((text) => html("li", {}, text)));
  part("levels").replaceChildren(...Object.entries(data.levels).filter(used).map(levelSwitch));
  list();
}

function position(event) {
  const { x, y } = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
  return { x: Math.min(Math.max(x, FRAME.left), FRAME.right), y: Math.min(Math.max(y, FRAME.top), FRAME.bottom) };
}

function dragged(event) {
  const [from, to] = [drag.from, position(event)];
  return { x: Math.min(from.x, to.x), y: Math.min(from.y, to.y), width: Math.abs(from.x - to.x), height: Math.abs(from.y - to.y) };
}

svg.addEventListener("pointerdown", (event) => {
  if (event.button === 0 && event.pointerType !== "touch") drag = { from: position(event), box: svg.appendChild(shape("rect", { class: "zoom" })) };
});
addEventListener("pointermove", (event) => drag && fill(drag.box, dragged(event), []));
for (const end of ["pointerup", "pointercancel"]) {
  addEventListener(end, (event) => {
    if (!drag) return;
    const { x, y, width, height } = dragged(event);
    const isWanted = end === "pointerup" && Math.min(width, height) > 8 && axes.x.high - axes.x.low > 0.01;
    if (isWanted) view.zoom = { x: [x, x + width].map(axes.x.power), y: [y + height, y].map(axes.y.power) };
    drag.box.remove();
    drag = null;
    if (isWanted) draw();
  });
}
part("find").addEventListener("input", list);
part("all").addEventListener("click", () => {
  view.listed = Infinity;
  list();
});
addEventListener("resize", () => data && draw());
// Halves both ranges around the chosen kernel. On a touch screen a drag scrolls the page.
part("closer").addEventListener("click", () => {
  const point = scene().points.find(({ kernel }) => kernel.key === view.chosen);
  const half = ({ low, high }, middle = (low + high) / 2) => [middle - (high - low) / 4, middle + (high - low) / 4];
  if (axes.x.high - axes.x.low > 0.01) view.zoom = { x: half(axes.x, point?.x), y: half(axes.y, point?.y) };
  draw();
});
part("reset").addEventListener("click", () => {
  view.zoom = null;
  draw();
});

// A job in history is read again only if live.js has found that it has changed.
const head = document.getElementById("head").dataset;
let last, drawnRecords;
for (;;) {
  const records = head.records;
  if (!last || (!(document.hidden || drag) && ("current" in head || records !== drawnRecords))) {
    const url = new URL(section.dataset.source, location.origin + location.pathname);
    const text = await fetch(url).then((response) => (response.ok ? response.text() : null)).catch(() => null);
    if (text) drawnRecords = records;
    if (text && text !== last) show(JSON.parse((last = text)));
    if (!last) part("empty").textContent = "The roofline could not be loaded.";
  }
  await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));
}
