// Drives the status page in headless Chromium. ../page.rs sets up the hub and runs this.
// With SCREENSHOTS set to a directory, it leaves a picture of each step there.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";

import { chromium } from "playwright-core";

const [url, hostile] = [process.argv[2], JSON.parse(process.argv[3])];
const executablePath = execFileSync("sh", ["-c", "command -v chromium"], { encoding: "utf8" }).trim();
const browser = await chromium.launch({ executablePath });
const page = await browser.newPage({ viewport: { width: 1280, height: 900 } });
page.setDefaultTimeout(60_000);

const problems = [];
page.on("pageerror", (error) => problems.push(error.message));
page.on("console", (message) => {
  // A hub that has only just started answers 503 once.
  if (message.type() === "error" && !message.text().includes("503")) problems.push(message.text());
});
page.on("request", (request) => {
  if (!request.url().startsWith(url)) problems.push(`fetched ${request.url()}`);
});

const sees = (selector, hasText) => page.locator(selector, { hasText }).first().waitFor();
const column = (number) => page.locator(`#listing tbody td:nth-child(${number})`).allTextContents();
const click = (name) => page.getByRole("button", { name }).first().click();
const shown = (text) => text.replaceAll("\u202e", "\\u{202e}");

async function checkLayout(name) {
  assert.ok(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth), `${name} overflows`);
  assert.ok((await page.locator("*").count()) < 2000, `${name} has too many elements`);
  assert.equal(await page.locator("#listing :is(img, svg, script, b)").count(), 0);
  if (process.env.SCREENSHOTS) {
    await page.screenshot({ path: `${process.env.SCREENSHOTS}/${name}.png` });
  }
}

async function overview() {
  await sees("#health", "live");
  await sees("#tiles > div", /Robots connected1.*10,000 absent/);
  await sees("#tiles > div", /Messages out[1-9]/);
  await sees("#latency .legend", /p99[\d.]+ [µm]?s/);
  await page.locator("#throughput path.trace.teal[d*=L]").waitFor({ state: "attached" });
  await sees("#drops tr", /no_subscriber.*no one was subscribed/);
  assert.equal(await page.locator("#shards tbody tr").count(), 2);
  await checkLayout("overview");
}

async function robots() {
  await sees("#range", /^1–50 of 10,00\d/);
  await click("Next");
  await sees("#range", /^51–100 of/);
  assert.equal((await column(1))[0], "cart-00051");
  await click("Name");
  await sees("#listing tbody tr:first-child", /^amr-1connected/);
  await page.fill("#search", "CART-0999");
  await sees("#range", /^1–10 of 10\b/);
  await page.fill("#search", "<i>&=#");
  await sees("#listing", "Nothing matches.");
}

async function flows() {
  await page.fill("#search", "");
  await click("Flows");
  await click("Rate");
  await sees("#listing tbody tr:first-child", /^\/site\/load.*Hz/);
  await page.fill("#search", "/evil/");
  await sees("#range", /^1–6 of 6\b/);
  const names = await column(1);
  hostile.flows.forEach((name) => assert.ok(names.includes(shown(name)), `${name} is not among ${names}`));
  await page.locator("#listing").scrollIntoViewIfNeeded();
  await checkLayout("flows");
}

async function r2r() {
  await page.fill("#search", "");
  await click("R2R units");
  await sees("#listing tbody tr", /^ACME0+1online\d+<b>lift<\/b>/);
  await checkLayout("units");
  await click("R2R alarms");
  await sees("#range", /^1–3 of 3\b/);
  assert.ok((await column(4))[0].endsWith(shown(hostile.text)));
  await page.emulateMedia({ colorScheme: "dark" });
  await checkLayout("alarms");
  await page.setViewportSize({ width: 390, height: 1400 });
  await checkLayout("phone");
}

try {
  await page.goto(url);
  for (const step of [overview, robots, flows, r2r]) await step();
  assert.equal(await page.evaluate(() => window.pwned), undefined);
  assert.deepEqual(problems, []);
  console.log("stop the hub");
  await sees("body.stale #health", "no answer from the hub");
} catch (error) {
  console.error(problems, await page.locator("body").innerText());
  throw error;
} finally {
  await browser.close();
}
