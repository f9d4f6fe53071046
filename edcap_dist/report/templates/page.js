"use strict";
// Names reach the page only as text nodes, so none can become markup.
const COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9",
                 "#7b4fb5", "#8c6d31", "#b5b800", "#17797a", "#a3123a", "#4d5b7c"];
const OTHER_COLOUR = "#9aa3ad", REJECTED_COLOUR = "#ffffff", SIZE = 512, BINS = 20;
const models = JSON.parse(document.getElementById("drawings").textContent);
const articles = [...document.querySelectorAll("article")];

const bytes = (text) => Uint8Array.from(atob(text), (character) => character.charCodeAt(0));

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

const hasLevels = (axis) => axis.labels && !axis.ranked;
const stepAt = (axis, share) => Math.min(axis.steps - 1, Math.floor(share * axis.steps));
// Missing values have the last step of a side, and the others share the rest.
const presentShare = (axis) => 1 - axis.missing / axis.steps;

function valueAt(axis, share) {
  if (axis.labels) return axis.labels[stepAt(axis, share)];
  if (share > presentShare(axis)) return "missing";
  const range = axis.high - axis.low, value = axis.low + (share / presentShare(axis)) * range;
  const digits = 3 + Math.floor(Math.log10(Math.max(Math.abs(value), range))) - Math.floor(Math.log10(range));
  return String(Number(value.toPrecision(Math.min(digits, 17))));
}

// The values at the ends of a side, and in its middle where that does not follow from the ends.
function sideOf(axis, className) {
  const [low, high] = axis.ends ?? [valueAt(axis, 0), valueAt(axis, presentShare(axis))];
  const values = [low, axis.ranked && axis.steps > 4 ? valueAt(axis, 0.5) : "", axis.missing ? `${high} ┆ missing` : high];
  const name = element("span", "name", element("bdi", "", axis.name), axis.ranked ? element("small", "", "by quantile") : "");
  return element("div", `axis ${className}`, ...values.map((text) => element("bdi", "", text)), name);
}

// A square plot whose coordinates run from 0 to 1, upwards and to the right.
class Plot {
  constructor(caption, across, up) {
    this.sides = [across, up];
    this.canvas = Object.assign(element("canvas", ""), { width: SIZE, height: SIZE, role: "img", ariaLabel: caption });
    this.figure = element("figure", "", element("figcaption", "", caption), sideOf(up, "vertical"), this.canvas,
                          sideOf(across, "horizontal"));
    this.pen = this.canvas.getContext("2d");
  }

  cell(column, columns, row, rows, colour, opacity) {
    const edge = (step, steps) => Math.round((SIZE * step) / steps);
    Object.assign(this.pen, { fillStyle: colour, globalAlpha: opacity });
    this.pen.fillRect(edge(column, columns), SIZE - edge(row + 1, rows),
                      edge(column + 1, columns) - edge(column, columns), edge(row + 1, rows) - edge(row, rows));
  }

  // Dashed lines set the steps for missing values apart.
  markMissing() {
    const [x, y] = this.sides.map((axis) => SIZE * presentShare(axis));
    Object.assign(this.pen, { fillStyle: "#5d6878", globalAlpha: 1 });
    for (let along = 0; along < SIZE; along += 16) {
      if (x < SIZE) this.pen.fillRect(x - 1, along, 2, 8);
      if (y < SIZE) this.pen.fillRect(along, SIZE - y - 1, 8, 2);
    }
  }

  dot([x, y], radius, fill, stroke, lineWidth) {
    Object.assign(this.pen, { fillStyle: fill, strokeStyle: stroke, lineWidth, globalAlpha: 1 });
    this.pen.beginPath();
    this.pen.arc(x * SIZE, (1 - y) * SIZE, radius, 0, 2 * Math.PI);
    this.pen.fill();
    this.pen.stroke();
  }
}

// The two chosen coordinates of each packed point.
function pairsOf(model, packed, across, up) {
  const places = bytes(packed), pairs = [];
  for (let at = 0; at < places.length; at += model.axes.length) {
    pairs.push([(places[at + across] + 0.5) / 256, (places[at + up] + 0.5) / 256]);
  }
  return pairs;
}

// Planes are stored for each pair with the lower feature first. A single feature has one, against itself.
function planeOf(model, slice, across, up) {
  const steps = model.axes.map((axis) => axis.steps), [first, second] = [Math.min(across, up), Math.max(across, up)];
  let start = 0;
  for (let i = 0; i <= first; i++) {
    for (let j = i + 1; j < (i < first ? steps.length : second); j++) start += steps[i] * steps[j];
  }
  const planes = bytes(slice.planes);
  return (column, row) => planes[start + (across <= up ? column * steps[second] + row : row * steps[second] + column)];
}

function answer(model, byte) {
  if (byte === model.rejected) return { name: "rejected", colour: REJECTED_COLOUR };
  if (byte === model.other) return { name: "other classes", colour: OTHER_COLOUR };
  return { name: model.volumes[byte].name, colour: COLOURS[byte] };
}

function slicePlot(model, slice, across, up) {
  const [x, y] = [model.axes[across], model.axes[up]], byteAt = planeOf(model, slice, across, up);
  const plot = new Plot(`Through ${slice.name}`, x, y);
  for (let column = 0; column < x.steps; column++) {
    for (let row = 0; row < y.steps; row++) {
      plot.cell(column, x.steps, row, y.steps, answer(model, byteAt(column, row)).colour, 0.45);
    }
  }
  plot.markMissing();
  model.volumes.forEach((volume, index) =>
    pairsOf(model, volume.rows, across, up).forEach((pair) => plot.dot(pair, 4, COLOURS[index], "white", 1)));
  const [place] = pairsOf(model, slice.place, across, up);
  plot.dot(place, 11, "transparent", "black", 4);
  // The step that holds the row has the row's own value.
  const described = (axis, feature, share, own) =>
    `${axis.name} = ${stepAt(axis, share) === stepAt(axis, own) ? slice.values[feature] : valueAt(axis, share)}`;
  plot.figure.firstChild.title = model.axes.map((axis, index) => `${axis.name} = ${slice.values[index]}`).join("\n");
  plot.canvas.onmousemove = ({ offsetX, offsetY }) => {
    const within = (share) => Math.min(Math.max(share, 0), 0.999);
    const [a, b] = [within(offsetX / plot.canvas.clientWidth), within(1 - offsetY / plot.canvas.clientHeight)];
    const { name } = answer(model, byteAt(stepAt(x, a), stepAt(y, b)));
    plot.canvas.title = [described(x, across, a, place[0]), described(y, up, b, place[1]), name].join("\n");
  };
  return plot.figure;
}

function projectionPlot(model, volume, colour, across, up) {
  const [x, y] = [model.axes[across], model.axes[up]];
  const [columns, rows] = [x, y].map((axis) => (axis.missing || hasLevels(axis) ? axis.steps : BINS));
  const points = pairsOf(model, volume.points, across, up), counts = new Array(columns * rows).fill(0);
  const method = !points.length ? ", none found" : volume.walked ? ", by random walks" : "";
  const plot = new Plot(`Class ${volume.name}: ${volume.share} of the cells${method}`, x, y);
  for (const [a, b] of points) counts[Math.floor(a * columns) * rows + Math.floor(b * rows)]++;
  const most = Math.max(1, ...counts);
  counts.forEach((count, bin) => plot.cell(Math.floor(bin / rows), columns, bin % rows, rows, colour, 0.85 * (count / most) ** 0.7));
  plot.markMissing();
  for (const pair of pairsOf(model, volume.rows, across, up)) plot.dot(pair, 4, "#1c2430", "white", 1);
  return plot.figure;
}

// The features, those along which the classes' rows lie furthest apart first.
function mostTelling(model) {
  const mean = (numbers) => numbers.reduce((sum, each) => sum + each, 0) / numbers.length;
  const spread = model.axes.map((axis, feature) => {
    const means = model.volumes.filter((volume) => volume.rows)
      .map((volume) => mean(pairsOf(model, volume.rows, feature, feature).map(([place]) => place)));
    return (mean(means.map((each) => (each - mean(means)) ** 2)) || 0) - (hasLevels(axis) ? 1 : 0);
  });
  return [...spread.keys()].sort((a, b) => spread[b] - spread[a]);
}

function legend(model) {
  const shown = [...model.volumes.keys(), ...(model.hiddenClasses ? [model.other] : []), model.rejected].map((byte) => {
    const { name, colour } = answer(model, byte), swatch = element("i", "");
    swatch.style.background = colour;
    return element("span", "", swatch, element("bdi", "", name));
  });
  return model.hiddenFeatures > 0 ? [...shown, element("span", "hint", `${model.hiddenFeatures} more features are not drawn.`)] : shown;
}

// The chosen pair of features carries over from one model to the next.
let chosen = null;

function draw(model, section) {
  const [across, up] = chosen.map((feature) => feature % model.axes.length);
  for (const [name, feature] of Object.entries({ across, up })) section.querySelector(`.${name}`).selectedIndex = feature;
  section.querySelector(".slices").replaceChildren(...model.slices.map((slice) => slicePlot(model, slice, across, up)));
  section.querySelector(".projections").replaceChildren(
    ...model.volumes.map((volume, index) => projectionPlot(model, volume, COLOURS[index], across, up)));
}

const pictured = articles.map((article, index) => [models[index], article.querySelector(".pictures")]).filter(([, section]) => section);

for (const [model, section] of pictured) {
  const [first, second = first] = mostTelling(model);
  chosen ??= [first, second];
  section.querySelector(".legend").append(...legend(model));
  section.querySelectorAll("select").forEach((select, side) => {
    select.append(...model.axes.map((axis) => element("option", "", axis.name)));
    select.onchange = () => {
      // Choosing the feature that the other side has swaps the two.
      if (select.selectedIndex === chosen[1 - side]) chosen.reverse();
      else chosen[side] = select.selectedIndex;
      pictured.forEach((each) => draw(...each));
    };
  });
  draw(model, section);
}

const modelChoice = document.getElementById("model");
modelChoice.onchange = () => articles.forEach((article, index) => (article.hidden = index !== modelChoice.selectedIndex));
modelChoice.onchange();
