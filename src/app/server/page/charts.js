// The charts of the last minute.

const SECONDS_SHOWN = 60;
const COLORS = ["#2878c8", "#e07b20", "#2a9d6f", "#b058b8", "#c8464b", "#8a7b28", "#22a0b8", "#7d8590"];
const percent = (share) => `${Math.round(100 * share)}%`;
const perSecond = (count) => `${count.toFixed(count < 10 ? 1 : 0)}/s`;
const rate = (bytes) => bytes < 1e9 ? `${(bytes / 1e6).toFixed(1)} MB/s` : `${(bytes / 1e9).toFixed(2)} GB/s`;

class Chart {
  // Without `top`, the highest value shown is the top.
  constructor(title, format, top) {
    const section = add(byId("charts"), "section");
    const heading = add(section, "div");
    add(heading, "h2", "", title);
    this.scale = add(heading, "span", "faint");
    this.plot = section.appendChild(document.createElementNS("http://www.w3.org/2000/svg", "svg"));
    this.plot.setAttribute("viewBox", `0 -0.02 ${SECONDS_SHOWN - 1} 1.04`);
    this.plot.setAttribute("preserveAspectRatio", "none");
    Object.assign(this, { format, top, legend: add(section, "div", "legend"), samples: [] });
  }

  // `values` maps each line's name to a number.
  push(values) {
    this.samples = [...this.samples.slice(1 - SECONDS_SHOWN), values];
    const top = this.top ?? Math.max(0, ...this.samples.flatMap(Object.values));
    this.scale.textContent = `0 to ${this.format(top)}`;
    this.plot.replaceChildren();
    this.legend.replaceChildren();
    Object.keys(values).forEach((name, index) => {
      const line = this.plot.appendChild(document.createElementNS(this.plot.namespaceURI, "polyline"));
      const first = SECONDS_SHOWN - this.samples.length;
      const heights = this.samples.map((sample) => Math.min(1, (sample[name] ?? 0) / (top || 1)));
      line.setAttribute("points", heights.map((height, at) => `${first + at},${1 - height}`).join(" "));
      const entry = add(this.legend, "span");
      add(entry, "i").style.background = line.style.stroke = COLORS[index % COLORS.length];
      entry.append(`${name} ${this.format(values[name])}`);
    });
  }
}

const charts = {
  drives: new Chart("Drives", rate),
  time: new Chart("Time", percent, 1),
  cache: new Chart("Expert cache", percent, 1),
  tokens: new Chart("Tokens and drafts", perSecond),
};

async function readMetrics() {
  const figures = { seconds: performance.now() / 1000 };
  for (const line of (await (await call("metrics")).text()).split("\n")) {
    const [, name, drive = "", value] = line.match(/^millrace_(\w+)(?:\{drive="(\d+)".*\})? (\S+)$/) ?? [];
    if (name) figures[name + drive] = Number(value);
  }
  return figures;
}

function plot(before, now) {
  const speed = (name) => Math.max(0, now[name] - before[name] || 0) / (now.seconds - before.seconds);
  const drives = {};
  for (let drive = 1; `drive_read_bytes_total${drive}` in now; drive++)
    drives[`drive ${drive}`] = speed(`drive_read_bytes_total${drive}`);
  charts.drives.push(drives);
  const waiting = speed("read_wait_seconds_total");
  charts.time.push({ "waiting for drives": waiting, computing: Math.max(0, speed("pass_seconds_total") - waiting) });
  charts.cache.push({ hits: speed("expert_cache_hits_total") / speed("experts_needed_total") || 0 });
  charts.tokens.push({
    generated: speed("generated_tokens_total"), drafted: speed("drafted_tokens_total"), accepted: speed("accepted_tokens_total"),
  });
}
