// Users' text is only ever read from attributes and written with textContent.
const all = (selector, parent = document) => [...parent.querySelectorAll(selector)];

for (const box of all(".command")) {
  const [text, button] = box.children;
  button.onclick = async () => {
    getSelection().selectAllChildren(text); // for Ctrl-C, where the clipboard is not allowed
    await navigator.clipboard?.writeText(text.textContent).catch(() => {});
  };
}

for (const chart of all(".chart")) {
  const curves = JSON.parse(chart.dataset.curves);
  const [svg, dot, readout] = chart.children;
  const { width, height } = svg.viewBox.baseVal;
  let [line, place] = [0, 0];

  const show = () => {
    const { name, points, best } = curves[line];
    const [step, value, x, y] = points[place];
    const note = best.includes(step) ? " (best epoch)" : "";
    readout.textContent = `${name}: ${value} at step ${step.toLocaleString("en")}${note}`;
    Object.assign(dot.style, { left: `${(100 * x) / width}%`, top: `${(100 * y) / height}%` });
    dot.hidden = false;
  };
  const nearest = (lines, x, y) => {
    let least = Infinity;
    for (const index of lines) {
      curves[index].points.forEach((point, at) => {
        const distance = Math.hypot(point[2] - x, y === null ? 0 : point[3] - y);
        if (distance < least) [least, line, place] = [distance, index, at];
      });
    }
  };
  chart.onpointermove = chart.onpointerdown = (event) => {
    const box = svg.getBoundingClientRect();
    const scale = width / box.width;
    nearest(curves.keys(), (event.clientX - box.x) * scale, (event.clientY - box.y) * scale);
    show();
  };
  chart.onkeydown = (event) => {
    const { points } = curves[line];
    const along = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity }[event.key];
    const across = { ArrowUp: curves.length - 1, ArrowDown: 1 }[event.key];
    if (along) place = Math.max(0, Math.min(points.length - 1, place + along));
    else if (across !== undefined) nearest([(line + across) % curves.length], points[place][2], null);
    else return;
    event.preventDefault();
    show();
  };
  chart.onfocus = show;
}

for (const form of all("#audit form")) {
  const inputs = all("input", form);
  const classes = new Set(all("option", form).map((option) => option.value));
  const choices = new Map(); // by path, since an image may be listed under two problems
  const buttons = (input) => all("button", input.parentElement);
  const isValid = (input) =>
    !input.value ||
    buttons(input).some((button) => button.value === input.value) ||
    classes.has(input.value) ||
    ("several" in form.dataset &&
      (input.value === "none" || input.value.split("|").every((name) => classes.has(name.trim()))));
  const corrections = () =>
    new Map(
      inputs
        .filter((input) => input.value && input.value !== buttons(input)[0].value)
        .map((input) => [input.name, input.value]),
    );

  const update = () => {
    for (const input of inputs) {
      const value = choices.get(input.name) ?? "";
      if (input.value !== value) input.value = value;
      input.setCustomValidity(isValid(input) ? "" : "This is not a class.");
      for (const button of buttons(input)) button.ariaPressed = button.value === value;
    }
    const count = corrections().size;
    form.querySelector("output").textContent = `${count} correction${count === 1 ? "" : "s"}`;
  };
  // A notebook's frame has no storage, and the choices then last until it is closed.
  const remember = (path, value) => {
    choices.set(path, value);
    update();
    try {
      localStorage.setItem(form.dataset.run, JSON.stringify([...choices]));
    } catch {}
  };
  try {
    for (const entry of JSON.parse(localStorage.getItem(form.dataset.run))) choices.set(...entry);
  } catch {}
  update();

  inputs.forEach((input, index) => {
    const next = () => inputs[index + 1] && buttons(inputs[index + 1])[0].focus();
    input.oninput = () => remember(input.name, input.value);
    input.oninvalid = () => (input.closest("details").open = true);
    input.onkeydown = (event) => {
      if (event.key !== "Enter") return;
      event.preventDefault();
      if (input.reportValidity()) next();
    };
    for (const button of buttons(input)) {
      button.onclick = (event) => {
        remember(input.name, button.value);
        if (!event.detail) next(); // pressed with the keyboard
      };
    }
  });

  form.querySelector(".primary").onclick = (event) => {
    event.preventDefault();
    if (!form.reportValidity()) return;
    const quoted = (text) => `"${text.replaceAll('"', '""')}"`;
    const asText = (text) => text.replace(/^(?=[=+\-@\t\r'])/, "'"); // never a formula
    const rows = [...corrections()].map(([path, value]) => `${quoted(path)},${quoted(asText(value))}`);
    const file = new Blob([["path,correction", ...rows, ""].join("\r\n")], { type: "text/csv" });
    const link = document.createElement("a");
    Object.assign(link, { href: URL.createObjectURL(file), download: event.target.value }).click();
  };
}

let closed = [];
onbeforeprint = () => (closed = all("details:not([open])")).forEach((each) => (each.open = true));
onafterprint = () => closed.forEach((each) => (each.open = false));
