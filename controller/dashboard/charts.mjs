// Charts, as SVG that stretches to its place.

import { element, tag } from "./dom.mjs";
import { number, span } from "./format.mjs";

/**
 * @param {string} description For those who cannot see it.
 * @param {number} stepSeconds
 * @param {{ values: number[], hue: number | string, isLimit?: boolean }[]} lines
 * @param {number} top Values above it are drawn at it.
 * @returns {Element}
 */
export function timeline(description, stepSeconds, lines, top) {
  const width = lines[0].values.length;
  const paths = lines.map(({ values, hue, isLimit }) => {
    const heights = values.map((value) => (100 - (100 * Math.min(value, top)) / top).toFixed(1));
    const steps = `M0 ${heights[0]}${heights.map((height) => `V${height}h1`).join("")}`;
    return isLimit
      ? [element(`path.limit.hue-${hue}`, { d: steps })]
      : [element(`path.area.hue-${hue}`, { d: `${steps}V100H0z` }), element(`path.hue-${hue}`, { d: steps })];
  });
  const frame = { viewBox: `0 0 ${width} 100`, preserveAspectRatio: "none", role: "img", "aria-label": description };
  return tag(
    "figure.chart",
    tag("div.scale", [top, top / 2, 0].map((value) => tag("span", number(value)))),
    element("svg", frame, element("path.grid", { d: `M0 0H${width}M0 50H${width}` }), paths),
    tag("figcaption", tag("span", `${span(width * stepSeconds)} ago`), tag("span", "now")),
  );
}

/**
 * A round number that is at least `value`, and whose half is whole.
 * @param {number} value
 * @returns {number}
 */
export function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return unit * ([2, 4, 6, 10].find((factor) => factor * unit >= value) ?? 10);
}

/**
 * Parts of a whole, side by side. The figures must stand beside it.
 * @param {{ amount: number, hue: number | string }[]} parts
 * @param {number} whole
 * @returns {Element}
 */
export function bar(parts, whole) {
  let end = 0;
  const rects = parts.map(({ amount, hue }) => {
    const width = (100 * amount) / (whole || 1);
    end += width;
    return element(`rect.hue-${hue}`, { x: end - width, width, height: 1 });
  });
  return element("svg.bar", { viewBox: "0 0 100 1", preserveAspectRatio: "none", "aria-hidden": "true" }, rects);
}
