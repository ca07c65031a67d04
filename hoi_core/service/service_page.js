"use strict";
const byId = id => document.getElementById(id);
const number = id => (byId(id).value === "" ? null : Number(byId(id).value));
const hasKeyframe = byId("main").dataset.hasKeyframe === "true";
const chosen = {video: null, photo: null, box: null};
const shown = {};  // for each kind of job, the one that its panel follows

async function call(method, path, body, headers = {}) {
  const isJson = body !== undefined && !(body instanceof File);
  const response = await fetch(path, {
    method,
    body: isJson ? JSON.stringify(body) : body,
    headers: {"Content-Type": isJson ? "application/json" : "application/octet-stream", ...headers},
  });
  if (response.status === 401) byId("login").hidden = false;
  if (!response.ok) {
    const {detail} = await response.json().catch(() => ({detail: response.statusText}));
    throw Object.assign(new Error(detail), {status: response.status});
  }
  return response.status === 204 ? null : response.json();
}

function complain(text) {
  Object.assign(byId("error"), {textContent: text, hidden: !text});
}

const reporting = action => async event => {
  complain("");
  try { await action(event); } catch (error) { complain(error.message); }
};

// Choosing

async function choose(what) {
  const file = byId(what).files[0];
  chosen[what] = null;
  byId("preview").disabled = byId("run").disabled = true;
  if (!file) return;
  const {id} = await call("POST", "files", file);
  if (byId(what).files[0] !== file) return;
  chosen[what] = {id, name: file.name};
  byId("preview").disabled = byId("run").disabled = !(chosen.video && chosen.photo);
  if (what === "video") showFrame();
}

function showFrame() {
  setBox(null);
  byId("at").value = Math.max(number("at"), number("start"));
  if (chosen.video) Object.assign(byId("frame"), {src: `files/${chosen.video.id}/frame?at=${number("at")}`, hidden: false});
}

function pixelOf(event) {
  const frame = byId("frame"), {left, top, width, height} = frame.getBoundingClientRect();
  const along = (share, size) => Math.round(size * Math.min(Math.max(share, 0), 1));
  return [along((event.clientX - left) / width, frame.naturalWidth), along((event.clientY - top) / height, frame.naturalHeight)];
}

function setBox(box) {
  chosen.box = box && box[2] - box[0] > 2 && box[3] - box[1] > 2 ? box : null;
  byId("box").hidden = !chosen.box;
  if (!chosen.box) return;
  const {naturalWidth, naturalHeight} = byId("frame"), [x0, y0, x1, y1] = box;
  Object.assign(byId("box").style, {
    left: `${100 * x0 / naturalWidth}%`, width: `${100 * (x1 - x0) / naturalWidth}%`,
    top: `${100 * y0 / naturalHeight}%`, height: `${100 * (y1 - y0) / naturalHeight}%`,
  });
}

function drag(down) {
  const stage = byId("stage"), [x, y] = pixelOf(down);
  setBox(null);
  stage.setPointerCapture(down.pointerId);
  stage.onpointermove = move => {
    const [u, v] = pixelOf(move);
    setBox([Math.min(x, u), Math.min(y, v), Math.max(x, u), Math.max(y, v)]);
  };
  stage.onlostpointercapture = () => { stage.onpointermove = null; };
}

function request() {
  return {
    video: chosen.video.id, product: chosen.photo.id, label: `${chosen.photo.name} in ${chosen.video.name}`,
    box: chosen.box, at: chosen.box && number("at"), start: number("start") ?? 0, end: number("end"),
    height_cm: number("height_cm"), description: byId("description").value.trim() || null,
    scale: number("scale") ?? 1, rotate: number("rotate") ?? 0, seed: number("seed") ?? 0,
  };
}

// Jobs

const isOpen = job => job.status === "queued" || job.status === "running";

async function submit(wanted) {
  // The same wish gets the same job, so a second click costs nothing. After a failure it gets a new one.
  const wish = JSON.stringify(wanted);
  const post = () => call("POST", "jobs", wanted, {
    "Idempotency-Key": sessionStorage[wish] ??= crypto.getRandomValues(new Uint32Array(4)).join("-"),
  });
  const job = await post();
  if (isOpen(job) || job.status === "done") return job;
  delete sessionStorage[wish];
  return post();
}

async function follow(job) {
  const kind = job.request.kind, media = byId(kind), own = shown[kind] = {job};
  media.hidden = true;
  media.pause?.();
  while (shown[kind] === own) {
    const state = job.status !== "running" ? job.status : job.progress ? `${Math.round(100 * job.progress)}%` : "tracking";
    byId(`${kind}-state`).textContent = job.status === "done" ? "" : `(${state})`;
    if (kind === "result") showReview(own.job = job);
    if (!isOpen(job)) break;
    await new Promise(wake => setTimeout(wake, 700));
    job = await call("GET", `jobs/${job.id}`).catch(error => {
      if (error.status < 500) throw error;
      return job;  // the service is restarting
    });
  }
  if (shown[kind] !== own) return;
  if (job.status === "done") Object.assign(media, {src: `jobs/${job.id}/result`, hidden: false});
  if (kind === "result") await listJobs();
  if (job.status === "failed") {
    byId("candidates").src = `jobs/${job.id}/picture`;
    throw new Error(job.reason);
  }
}

function showReview(job) {
  for (const id of ["approve", "reject", "again"]) byId(id).disabled = job.status !== "done";
  byId("cancel").disabled = !isOpen(job);
  byId("verdict").textContent = job.verdict?.verdict ?? "";
  const {scores, flags} = job, percent = share => `${Math.round(100 * share)}%`;
  byId("scores").textContent = !scores ? "" : `seed ${job.request.seed} · product ${percent(scores.product)} · `
    + `${scores.fidelity === null ? "" : `fidelity ${scores.fidelity.toFixed(2)} · `}old object left `
    + `${percent(scores.leftover)} · flicker ${scores.flicker.toFixed(1)}${flags.length ? ` · flagged: ${flags.join(", ")}` : ""}`;
  for (const warning of job.warnings) byId("scores").append(document.createElement("br"), `warning: ${warning}`);
}

async function preview() {
  byId("previews").hidden = false;
  byId("candidates").hidden = true;
  const wanted = request(), jobs = [];
  for (const kind of hasKeyframe ? ["keyframe", "draft"] : ["draft"]) jobs.push(await submit({...wanted, kind}));
  await Promise.all(jobs.map(follow));
}

async function review(job) {
  byId("review").hidden = false;
  byId("review").scrollIntoView();
  const source = submit({...job.request, kind: "source"});
  await Promise.all([follow(job), source.then(follow), listJobs()]);
}

async function judge(verdict) {
  showReview(shown.result.job = await call("PUT", `jobs/${shown.result.job.id}/verdict`, {verdict}));
  await listJobs();
}

async function tryAnotherSeed() {
  const last = shown.result.job.request, seed = byId("seed").value = Math.max(last.seed, number("seed")) + 1;
  await review(await submit({...last, seed}));
}

async function listJobs() {
  const {jobs} = await call("GET", "jobs?kind=result&limit=30");
  byId("jobs").replaceChildren();
  for (const job of jobs) {
    const row = byId("jobs").insertRow();
    for (const text of [job.request.label || job.id, job.request.seed, job.status, job.verdict?.verdict ?? ""]) {
      row.insertCell().textContent = text;
    }
    const open = Object.assign(document.createElement("button"), {textContent: "Open", onclick: reporting(() => review(job))});
    row.insertCell().append(open);
  }
  byId("main").hidden = false;
  byId("login").hidden = true;
}

// Wiring

byId("login").onsubmit = reporting(async event => {
  event.preventDefault();
  await call("POST", "session", undefined, {Authorization: `Bearer ${byId("token").value.trim()}`});
  await listJobs();
});
for (const what of ["video", "photo"]) byId(what).onchange = reporting(() => choose(what));
byId("at").onchange = byId("start").onchange = reporting(showFrame);
byId("frame").onerror = reporting(() => {
  byId("frame").hidden = true;
  return call("GET", byId("frame").src);  // for the reason
});
byId("stage").onpointerdown = drag;
byId("candidates").onload = () => { byId("candidates").hidden = false; };
byId("preview").onclick = reporting(preview);
byId("run").onclick = reporting(async () => review(await submit({...request(), kind: "result"})));
byId("approve").onclick = reporting(() => judge("approved"));
byId("reject").onclick = reporting(() => judge("rejected"));
byId("again").onclick = reporting(tryAnotherSeed);
byId("cancel").onclick = reporting(() => call("POST", `jobs/${shown.result.job.id}/cancel`));
for (const type of ["play", "pause", "seeked", "ratechange"]) {
  byId("result").addEventListener(type, ({target}) => {
    const before = Object.assign(byId("source"), {currentTime: target.currentTime, playbackRate: target.playbackRate});
    if (target.paused) before.pause(); else if (!before.hidden) before.play().catch(() => {});
  });
}
listJobs().catch(error => error.status === 401 || complain(error.message));
