// Drives the status page in a headless browser. ../page.rs sets up the hub, runs this, and does to
// the hub what this prints. With SCREENSHOTS set to a directory, it leaves a picture of each step there.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { createServer } from "node:http";

import puppeteer from "puppeteer-core";

const [program, hub, hostile] = [process.argv[2], process.argv[3], JSON.parse(process.argv[4])];

/** Stands between page and hub, for the answers that a healthy hub cannot be made to give. */
let alter = null;
const proxy = createServer(async (request, response) => {
  try {
    const answer = await fetch(new URL(request.url, hub), { signal: AbortSignal.timeout(30_000) });
    let [status, body] = [answer.status, await answer.text()];
    if (alter && answer.ok && request.url.startsWith("/api/overview")) {
      const overview = JSON.parse(body);
      [status, body] = [alter(overview) ?? status, JSON.stringify(overview)];
    }
    const headers = [...answer.headers].filter(([name]) => !["content-length", "connection"].includes(name));
    response.writeHead(status, Object.fromEntries(headers)).end(body);
  } catch {
    response.destroy();
  }
});
await new Promise((resolve) => proxy.listen(0, "127.0.0.1", resolve));
const url = `http://127.0.0.1:${proxy.address().port}/`;

const executablePath = execFileSync("sh", ["-c", 'command -v "$0"', program], { encoding: "utf8" }).trim();
const options = program === "chromium" ? { args: ["--no-sandbox"] } : { browser: "firefox" };
const browser = await puppeteer.launch({ executablePath, timeout: 120_000, ...options });
const page = await browser.newPage();
await page.setViewport({ width: 1280, height: 900 });
page.setDefaultTimeout(60_000);

const problems = [];
page.on("pageerror", (error) => problems.push(error.message));
page.on("console", (message) => {
  // A hub that has only just started answers 503 once.
  if (message.type() === "error" && !message.text().includes("503")) problems.push(message.text());
});
page.on("request", (request) => {
  if (request.url().startsWith("http") && !request.url().startsWith(url)) problems.push(`fetched ${request.url()}`);
});

async function until(what, probe, ...args) {
  for (const end = Date.now() + 60_000; !(await page.evaluate(probe, ...args)); ) {
    assert.ok(Date.now() < end, `gave up waiting for ${what}`);
    await new Promise((resolve) => setTimeout(resolve, 100));
  }
}

/** Waits for a visible element with this text, and clicks it if asked. */
function sees(selector, pattern, clicks = false) {
  const find = (selector, source, clicks) => {
    const matches = (it) => it.checkVisibility() && new RegExp(source).test(it.textContent);
    const found = [...document.querySelectorAll(selector)].find(matches);
    if (clicks) found?.click();
    return Boolean(found);
  };
  return until(`${pattern} in ${selector}`, find, selector, pattern.source, clicks);
}

const click = (pattern, selector = "button") => sees(selector, pattern, true);
const texts = (selector) => page.evaluate((it) => [...document.querySelectorAll(it)].map((found) => found.textContent), selector);
const column = (number) => texts(`#listing tbody td:nth-child(${number})`);
const shown = (text) => text.replaceAll("\u202e", "\\u{202e}");
const searchFor = (value) =>
  page.evaluate((value) => Object.assign(document.getElementById("search"), { value }).dispatchEvent(new Event("input")), value);

async function openTab(name, search = "") {
  await click(name, "#tabs button");
  await sees("#tabs [aria-current=true]", name);
  await searchFor(search);
}

async function checkLayout(name) {
  assert.ok(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth), `${name} overflows`);
  assert.ok((await texts("body *")).length < 2500, `${name} has too many elements`);
  assert.deepEqual(await texts("#listing :is(img, svg, script, b)"), []);
  if (process.env.SCREENSHOTS) {
    await page.screenshot({ path: `${process.env.SCREENSHOTS}/${program}-${name}.png`, fullPage: true });
  }
}

async function overview() {
  await sees("#health", /live/);
  await sees("#tiles > div", /Robots connected1.*1 held, 10,001 absent/);
  await sees("#tiles > div", /Messages out[1-9]/);
  await sees("#tiles > div", /Dropped[1-9].*unread/);
  await sees("#tiles > div", /R2R units online1of 2, 4 alarms/);
  await sees("#latency .legend", /p99[\d.]+ [µm]?s/);
  await until("a line", () => document.querySelector("#throughput path.trace.teal[d*=L]") !== null);
  await sees("#drops tr", /no_subscriber.*no one was subscribed/);
  assert.equal((await texts("#shards tbody tr")).length, 2);
  await checkLayout("overview");
}

async function robots() {
  await sees("#range", /^1–50 of 10,00\d/);
  await sees("#listing tbody tr:first-child", /^tug-3absent.*last seen/);
  await sees("#listing tbody tr:nth-child(2)", /^cart-1absent.*never seen/);
  await click(/Next/);
  await sees("#range", /^51–100 of/);
  assert.equal((await column(1))[0], "cart-50");
  await click(/Name/);
  await sees("#listing tbody tr:first-child", /^amr-1held/);
  await searchFor("CART-999");
  await sees("#range", /^1–11 of 11\b/);
  await page.reload();
  await sees("#range", /^1–11 of 11\b/);
  await searchFor("<i>&=#?");
  await sees("#listing", /Nothing matches/);
}

async function flows() {
  await openTab(/Flows/);
  await click(/Rate/);
  await sees("#listing tbody tr:first-child", /^\/site\/.*Hz/);
  await searchFor("/evil/");
  await sees("#range", /^1–6 of 6\b/);
  const names = await column(1);
  hostile.flows.forEach((name) => assert.ok(names.includes(shown(name)), `${name} is not among ${names}`));
  await checkLayout("flows");
  await searchFor("no_sub");
  await sees("#listing tr", /^\/dock\/stautsclosed.*no_subscriber 3/);
  await searchFor("nothing");
  await click(/no_subscriber/, "#drops a");
  await sees("#listing tr", /^\/dock\/stauts/);
}

async function oneRobot() {
  await searchFor("/site/orders");
  await click(/^amr-1$/, "#listing a");
  await sees("#connections tbody tr", /^amr-1held/);
  await sees("#round-trip .legend", /round trip[\d.]+ [µm]?s/);
  await sees("#listing tr", /^amr-1.*hold.*by operator/);
  await checkLayout("robot");
  await openTab(/Flows/, "/site/");
  await sees("#range", /^1–1 of 1\b/);
  await click(/The whole hub/, "a");
  await sees("#tiles", /Robots connected/);
}

async function r2r() {
  await openTab(/R2R units/);
  await sees("#listing tbody tr", /^ACME0+1online\d+<b>lift<\/b>/);
  await checkLayout("units");
  await searchFor("offline");
  await sees("#listing tbody tr:only-child", /^ACME0+2offline/);
  await openTab(/R2R alarms/);
  await sees("#range", /^1–4 of 4\b/);
  assert.ok((await column(4))[0].endsWith(shown(hostile.text)));
  await checkLayout("alarms");
  await searchFor("überhitzung");
  await sees("#listing tbody tr:only-child", /Überhitzung/);
}

async function phone() {
  await page.setViewport({ width: 390, height: 1400 });
  await openTab(/Flows/, "/site/");
  await sees("#listing tr", /^\/site\/load/);
  const { nameLeft, cut } = await page.evaluate(() => {
    document.getElementById("listing").parentElement.scrollLeft = 10_000;
    const boxes = [...document.querySelectorAll(".figure, .list, #tiles dd, .of-hub .scroll")];
    return {
      nameLeft: document.querySelector("#listing td").getBoundingClientRect().left,
      cut: boxes.filter((box) => box.scrollWidth > box.clientWidth + 1).map((box) => box.textContent),
    };
  });
  assert.ok(nameLeft >= 0, "the name has scrolled out of view");
  assert.deepEqual(cut, []);
  await checkLayout("phone");
}

async function troubles() {
  alter = (overview) => void (overview.stats.fleet = { node_id: 1, backbone: "disconnected", peers: [], problems: [] });
  await sees("body:not(.stale) #health.warn", /NATS is down/);
  alter = (overview) => void Object.assign(overview, { healthy: false });
  await sees("body.stale #health.bad", /the hub is stuck/);
  await sees("#last-reading", /last reading at \d/);
  alter = () => 401;
  await sees("#health.bad", /wants its token/);
  alter = null;
  await sees("#health.good", /live/);

  const strokes = () => document.querySelector("#throughput path.trace.teal").getAttribute("d").split("M").length;
  const before = await page.evaluate(strokes);
  console.log("pause the hub");
  await sees("body.stale #health", /no answer from the hub/);
  await sees("#last-reading", /last reading at \d/);
  console.log("resume the hub");
  await until("a break in the line", `(${strokes})() > ${before}`);
  console.log("stop the hub");
  await sees("body.stale #health", /no answer from the hub/);
}

try {
  await page.goto(url);
  for (const step of [overview, robots, flows, oneRobot, r2r, phone]) await step();
  assert.equal(await page.evaluate(() => window.pwned), undefined);
  assert.deepEqual(problems, []);
  await troubles();
} catch (error) {
  console.error(problems, (await page.evaluate(() => document.body.innerText)).slice(0, 4000));
  throw error;
} finally {
  await browser.close();
  proxy.close();
  proxy.closeAllConnections();
}
