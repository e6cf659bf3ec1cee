// Drawing a gate on a density plot, by pointer or keys, and saving it. The server does the counting.
"use strict";

const STEP_PX = 6; // between the points of a lasso, and for each press of an arrow
let stroke = null; // the plot, its corners so far, and where the next would go, in pixels

const densityPlot = (event) => event.target.closest?.("#densities .plot");
const currentGate = () => JSON.parse(document.getElementById("explore").dataset.gate);
const distance = ([x0, y0], [x1, y1]) => Math.hypot(x1 - x0, y1 - y0);
const inData = ({ view }, pixels) => pixels.map((px, at) => +view.scale("xy"[at]).invert(px).toPrecision(5));

function showStroke(next) {
  if (stroke && stroke.plot !== next?.plot) stroke.plot.view.data("stroke", []).runAsync();
  if (!(stroke = next)) return;
  const { plot, corners, tip } = stroke;
  plot.view.data("stroke", [...corners, tip].map((at) => inData(plot, at)).map(([x, y]) => ({ x, y }))).runAsync();
}

// It replaces a polygon on the same axes, and narrows any other.
function closeGate() {
  const { plot, corners } = stroke;
  const first = 2 * all("#densities .plot").indexOf(plot);
  const [y, x] = all(".axes select").slice(first).map((select) => select.value);
  const { polygons = [], ellipsoids = [] } = currentGate();
  const drawn = { x, y, drawn: true, points: corners.map((at) => inData(plot, at)) };
  showStroke(null);
  return go({ gate: JSON.stringify({ polygons: [...polygons.filter((one) => one.x !== x || one.y !== y), drawn], ellipsoids }) });
}

function followStroke(event) {
  const plot = densityPlot(event);
  const isPress = event.type === "pointerdown" && event.button === 0;
  if (!plot?.view || !(isPress || stroke?.plot === plot)) return;
  const tip = placeOf(event, plot);
  const next = stroke?.plot === plot ? { ...stroke, tip } : { plot, corners: [], tip };
  const { corners } = next;
  if (isPress) {
    plot.setPointerCapture(event.pointerId);
    if (corners.length > 2 && distance(tip, corners[0]) < 2 * STEP_PX) return closeGate();
    next.pressedWith = corners.push(tip);
  } else if (next.pressedWith && distance(tip, corners.at(-1)) >= STEP_PX) corners.push(tip);
  const isLasso = event.type === "pointerup" && corners.length >= next.pressedWith + 2;
  if (event.type === "pointerup") delete next.pressedWith;
  showStroke(next);
  if (isLasso) closeGate();
}
for (const type of ["pointerdown", "pointermove", "pointerup"]) addEventListener(type, followStroke);

addEventListener("keydown", (event) => {
  if (event.key === "Escape") showStroke(null);
  const plot = densityPlot(event);
  const move = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1], " ": [0, 0] }[event.key];
  if (event.key === "Enter" && plot && stroke?.corners.length > 2) closeGate();
  if (!plot?.view || !move) return;
  event.preventDefault();
  const middle = ["x", "y"].map((name) => Math.max(...plot.view.scale(name).range()) / 2);
  const { corners, tip } = stroke?.plot === plot ? stroke : { corners: [], tip: middle };
  const moved = tip.map((px, at) => px + move[at] * STEP_PX * (event.shiftKey ? 5 : 1));
  showStroke({ plot, corners: event.key === " " ? [...corners, tip] : corners, tip: moved });
});

addEventListener("change", ({ target }) => target.matches(".axes select") && go({ [target.name]: target.value }));

addEventListener("submit", async (event) => {
  event.preventDefault();
  const input = event.target.elements.name;
  const body = JSON.stringify({ ...currentGate(), name: input.value.trim() });
  const post = (query) => fetch(`/gates${query}`, { method: "POST", headers: { "Content-Type": "application/json" }, body });
  try {
    let answer = await post("");
    if (answer.status === 409 && confirm(`Replace the gate ${input.value}?`)) answer = await post("?replace");
    if (answer.ok) return go({ gate: body });
    input.setCustomValidity((await answer.json()).problem);
  } catch {
    input.setCustomValidity("The dashboard did not answer, so the gate is not saved.");
  }
  input.reportValidity();
});
for (const type of ["input", "click"]) addEventListener(type, () => document.forms.save?.elements.name.setCustomValidity(""));
