"use strict";
// Names reach the page only as text nodes, so none can become markup.
const INK = "#1c2430", OTHER_COLOUR = "#9aa3ad", HATCH_COLOUR = "#8a94a3", TINT = 0.45, BINS = 20;
// In CSS pixels: a plot's side, and the room for a level's label. The canvas has twice as many.
const SIDE = 250, LEVEL = 13, SHARPNESS = 2;
const CHARACTERS_ACROSS = 34, CHARACTER = 7.5;

const bytes = (text) => Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
const stepAt = (axis, share) => Math.max(0, Math.min(axis.labels.length - 1, Math.floor(share * axis.labels.length)));
const longestTick = (axis) => Math.max(...axis.ticks.map(([, label]) => label.length));
// Missing values have the last step of a side, and the others share the rest.
const presentShare = (axis) => 1 - axis.missing / axis.labels.length;

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function styled(made, properties) {
  for (const [name, value] of Object.entries(properties)) made.style.setProperty(name, value);
  return made;
}

function ticksOf(axis, side) {
  const collides = ([share, label], at) =>
    at > 0 && (label.length + axis.ticks[at - 1][1].length) / 2 + 1 > (share - axis.ticks[at - 1][0]) * CHARACTERS_ACROSS;
  const turned = side === "across" && axis.ticks.some(collides);
  const ticks = axis.ticks.map(([share, label]) => styled(element("bdi", "", label), { "--at": `${100 * share}%` }));
  return styled(element("div", `ticks ${side}${turned ? " turned" : ""}`, ...ticks), { "--length": longestTick(axis) });
}

function nameOf(axis, className, arrow) {
  return element("p", className, element("bdi", "", axis.name), axis.ranked ? ", by rank" : "", `\u00a0${arrow}`);
}

// A plot whose coordinates run from 0 to 1, upwards and to the right.
class Plot {
  constructor(caption, across, up) {
    this.sides = [across, up];
    const [width, height] = this.sides.map((axis) => Math.max(SIDE, axis.ticks.length * LEVEL));
    this.canvas = Object.assign(element("canvas", ""), { width: width * SHARPNESS, height: height * SHARPNESS, role: "img", ariaLabel: caption });
    const plot = element("div", "plot", ticksOf(up, "up"), this.canvas, ticksOf(across, "across"));
    this.figure = element("figure", "", element("figcaption", "", caption), nameOf(up, "up-name", "↑"),
                          element("div", "scroll", plot), nameOf(across, "across-name", "→"));
    styled(this.figure, { "--width": `${width + 32 + CHARACTER * longestTick(up)}px`, "--least": `${across.ticks.length * LEVEL}px` });
    this.pen = this.canvas.getContext("2d", { willReadFrequently: true });
  }

  cell(column, columns, row, rows, fill, opacity) {
    const { width, height } = this.canvas;
    const [left, right] = [column, column + 1].map((step) => Math.round((width * step) / columns));
    const [bottom, top] = [row, row + 1].map((step) => Math.round(height * (1 - step / rows)));
    Object.assign(this.pen, { fillStyle: fill, globalAlpha: opacity });
    this.pen.fillRect(left, top, right - left, bottom - top);
  }

  // Dashed lines set the steps for missing values apart.
  markMissing() {
    const { width, height } = this.canvas, [x, y] = this.sides.map(presentShare);
    Object.assign(this.pen, { fillStyle: HATCH_COLOUR, globalAlpha: 1 });
    for (let along = 0; along < Math.max(width, height); along += 16) {
      if (x < 1) this.pen.fillRect(x * width - 1, along, 3, 8);
      if (y < 1) this.pen.fillRect(along, (1 - y) * height - 1, 8, 3);
    }
  }

  circle([x, y], radius, fill, stroke, lineWidth) {
    Object.assign(this.pen, { fillStyle: fill, strokeStyle: stroke, lineWidth, globalAlpha: 1 });
    this.pen.beginPath();
    const inside = (share, length) => Math.min(Math.max(share * length, radius), length - radius);
    this.pen.arc(inside(x, this.canvas.width), inside(1 - y, this.canvas.height), radius, 0, 2 * Math.PI);
    this.pen.fill();
    this.pen.stroke();
  }

  // No row hides another: those of one level are spread over its step, and those still on one spot make a larger dot.
  rows(places, colour, outline) {
    const spots = new Map();
    places.forEach((place, index) => {
      const spread = this.sides.map((axis, side) => {
        const offset = ((index + 1) * [0.7549, 0.5698][side]) % 1;
        return axis.discrete ? (stepAt(axis, place[side]) + 0.15 + 0.7 * offset) / axis.labels.length : place[side];
      });
      const key = spread.map((share) => Math.round(share * 128)).join();
      spots.set(key, [spread, (spots.get(key)?.[1] ?? 0) + 1]);
    });
    for (const [place, count] of [...spots.values()].sort((a, b) => b[1] - a[1])) this.circle(place, 4.5 * count ** 0.3, colour, outline, 1.2);
  }

  // Shows what `describe` says of the step under the pointer, or of the one that the arrow keys have reached.
  readOut(start, describe) {
    const readout = Object.assign(element("p", "readout"), { ariaLive: "polite" }), { canvas, sides } = this;
    const picture = this.pen.getImageData(0, 0, canvas.width, canvas.height);
    let steps;
    const moveTo = (shares) => {
      steps = sides.map((axis, side) => stepAt(axis, shares[side]));
      readout.textContent = describe(steps);
      this.pen.putImageData(picture, 0, 0);
      const [width, height] = [canvas.width / sides[0].labels.length, canvas.height / sides[1].labels.length];
      Object.assign(this.pen, { strokeStyle: "black", lineWidth: 4 });
      this.pen.strokeRect(steps[0] * width, canvas.height - (steps[1] + 1) * height, width, height);
    };
    canvas.tabIndex = 0;
    canvas.onfocus = () => steps || moveTo(start);
    canvas.onpointermove = canvas.onpointerdown = (event) => moveTo([event.offsetX / canvas.clientWidth, 1 - event.offsetY / canvas.clientHeight]);
    canvas.onblur = canvas.onmouseleave = () => this.pen.putImageData(picture, 0, 0);
    canvas.onkeydown = (event) => {
      const move = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowDown: [0, -1], ArrowUp: [0, 1] }[event.key];
      if (move) moveTo(sides.map((axis, side) => (steps[side] + move[side] + 0.5) / axis.labels.length));
      return !move;
    };
    this.figure.append(readout);
  }
}

function hatching(pen) {
  const tile = Object.assign(element("canvas", ""), { width: 14, height: 14 }), brush = tile.getContext("2d", { willReadFrequently: true });
  brush.fillStyle = HATCH_COLOUR;
  for (let along = 0; along < 14; along++) brush.fillRect(along, 13 - along, 2, 2);
  return pen.createPattern(tile, "repeat");
}

// The chosen pair of coordinates of each packed point.
function placesOf(model, packed, pair) {
  const all = bytes(packed), places = [];
  for (let at = 0; at < all.length; at += model.axes.length) places.push(pair.map((feature) => (all[at + feature] + 0.5) / 256));
  return places;
}

// The answers by column and row. Planes are stored for each pair with the lower feature first, and a single feature has one.
function planeOf(model, slice, [across, up]) {
  const steps = model.axes.map((axis) => axis.labels.length), [first, second] = [Math.min(across, up), Math.max(across, up)];
  let start = 0;
  for (let i = 0; i <= first; i++) {
    for (let j = i + 1; j < (i < first ? steps.length : second); j++) start += steps[i] * steps[j];
  }
  const planes = bytes(slice.planes), [right, above] = across <= up ? [steps[second], 1] : [1, steps[second]];
  return model.axes[across].labels.map((_, column) => model.axes[up].labels.map((_, row) => planes[start + column * right + row * above]));
}

function answerText(model, byte) {
  if (byte === model.rejected) return "no answer";
  return byte === model.other ? model.words.other : `${model.words.legend} ${model.volumes[byte].name}`;
}

function slicePlot(model, slice, pair, plane) {
  const sides = pair.map((feature) => model.axes[feature]), plot = new Plot(`From ${slice.name}`, ...sides);
  const hatch = hatching(plot.pen);
  plane.forEach((column, x) => column.forEach((byte, y) => {
    const fill = byte === model.rejected ? hatch : (model.volumes[byte]?.colour ?? OTHER_COLOUR);
    plot.cell(x, plane.length, y, column.length, fill, TINT);
  }));
  plot.markMissing();
  const own = model.volumes.find((volume) => volume.label === slice.label), [place] = placesOf(model, slice.place, pair);
  if (own) plot.rows(placesOf(model, own.rows, pair), own.colour, INK);
  plot.circle(place, 12, "transparent", "white", 8);
  plot.circle(place, 12, "transparent", "black", 4);
  plot.readOut(place, (steps) => {
    // The step that holds the row has the row's own value.
    const values = sides.map((axis, side) =>
      `${axis.name} = ${steps[side] === stepAt(axis, place[side]) ? slice.values[pair[side]] : axis.labels[steps[side]]}`);
    return `${values.join(", ")}: ${answerText(model, plane[steps[0]][steps[1]])}`;
  });
  return plot.figure;
}

function projectionPlot(model, volume, pair) {
  const sides = pair.map((feature) => model.axes[feature]);
  const [columns, rows] = sides.map((axis) => (axis.missing || axis.discrete ? axis.labels.length : BINS));
  const points = placesOf(model, volume.points, pair), counts = new Array(columns * rows).fill(0);
  const method = !points.length ? ", none found" : volume.walked ? ", by random walks" : "";
  const plot = new Plot(`${model.words.caption} ${volume.name}${volume.share ? `: ${volume.share} of the cells` : ""}${method}`, ...sides);
  for (const [x, y] of points) counts[Math.floor(x * columns) * rows + Math.floor(y * rows)]++;
  const most = Math.max(1, ...counts);
  counts.forEach((count, bin) => plot.cell(Math.floor(bin / rows), columns, bin % rows, rows, volume.colour, 0.85 * (count / most) ** 0.7));
  plot.markMissing();
  plot.rows(placesOf(model, volume.rows, pair), INK, "white");
  return plot.figure;
}

function legend(model) {
  const entry = (swatch, byte) => element("span", "", swatch, element("bdi", "", answerText(model, byte)));
  const tinted = (colour) => styled(element("i", ""), { background: `color-mix(in srgb, ${colour} ${100 * TINT}%, white)`, "border-color": colour });
  const entries = model.volumes.map((volume, byte) => entry(tinted(volume.colour), byte));
  if (model.classes > model.volumes.length) entries.push(entry(tinted(OTHER_COLOUR), model.other));
  if (model.slices.some((slice) => bytes(slice.planes).includes(model.rejected))) entries.push(entry(element("i", "rejected"), model.rejected));
  return entries;
}

// The names of the features that the reader has chosen. They carry over to each model that has both.
let chosen = [];

function draw(model, section) {
  const wanted = chosen.map((name) => model.axes.findIndex((axis) => axis.name === name));
  const pair = wanted.length && !wanted.includes(-1) ? wanted : model.pair;
  section.querySelectorAll("select").forEach((select, side) => (select.selectedIndex = pair[side]));
  const slices = model.slices.map((slice) => [slice, planeOf(model, slice, pair)]);
  const flat = slices.filter(([, plane]) => new Set(plane.flat()).size === 1);
  // A picture in one colour says less than a sentence does.
  const left = flat.length < slices.length ? flat : flat.slice(1);
  section.querySelector(".slices").replaceChildren(
    ...slices.filter((each) => !left.includes(each)).map(([slice, plane]) => slicePlot(model, slice, pair, plane)));
  section.querySelector(".flat").textContent = left.length
    ? `Not drawn, because these two features never change the answer there: ${left.map(([slice]) => slice.name).join("; ")}.` : "";
  section.querySelector(".projections").replaceChildren(...model.volumes.map((volume) => projectionPlot(model, volume, pair)));
  return pair;
}

const pictured = [...document.querySelectorAll("[data-drawings]")].map((section) => ({ section, model: JSON.parse(section.dataset.drawings) }));
const drawAll = () => pictured.forEach((each) => (each.pair = draw(each.model, each.section)));

for (const each of pictured) {
  each.section.querySelector(".legend").append(...legend(each.model));
  each.section.querySelectorAll("select").forEach((select, side) => {
    select.append(...each.model.choices.map((name) => element("option", "", name)));
    select.onchange = () => {
      // Choosing the feature that the other side has swaps the two.
      const pair = select.selectedIndex === each.pair[1 - side] ? each.pair.toReversed() : each.pair.with(side, select.selectedIndex);
      chosen = pair.map((feature) => each.model.axes[feature].name);
      drawAll();
    };
  });
}
drawAll();

for (const button of document.querySelectorAll("[data-copy]")) {
  const label = button.textContent;
  button.onblur = () => (button.textContent = label);
  button.onclick = async () => {
    try {
      await navigator.clipboard.writeText(button.dataset.copy);
      button.textContent = "Copied";
    } catch {
      // A page that is served without TLS has no clipboard.
      prompt("Copy this:", button.dataset.copy);
    }
  };
}
