// What the tests of the page see in it.

const assert = require('node:assert/strict');

// visit fails the test if the page throws, breaks its policy, raises an alert or reaches another origin.
async function visit(browser, t, url, options = {}) {
  const context = await browser.newContext(options);
  const page = await context.newPage();
  const faults = [];
  page.on('pageerror', (error) => faults.push(error.message));
  page.on('dialog', (dialog) => faults.push(`an alert: ${dialog.message()}`));
  page.on('console', (message) => /Content Security Policy|Trusted/i.test(message.text()) && faults.push(message.text()));
  page.on('request', (request) => new URL(request.url()).origin !== new URL(url).origin && faults.push(request.url()));
  t.after(async () => {
    await context.close();
    assert.deepEqual(faults, []);
  });
  await page.goto(url);
  return page;
}

const shows = (page, selector, text) => page.locator(selector, { hasText: text }).first().waitFor();

// leastContrast runs in the page. It returns the lowest WCAG ratio of any text to what lies behind it.
function leastContrast() {
  const canvas = new OffscreenCanvas(1, 1).getContext('2d', { willReadFrequently: true });
  const luminance = (colours) => {
    for (canvas.fillStyle of colours) canvas.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((c) => (c <= 10 ? c / 3294 : ((c / 255 + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (node) => (node ? [...behind(node.parentElement), getComputedStyle(node).backgroundColor] : []);
  const texts = [...document.body.querySelectorAll('*')].filter((node) => node.checkVisibility() && [...node.childNodes].some((child) => child.data?.trim()));
  const ratios = texts.map((node) => luminance([getComputedStyle(node).color]) / luminance(behind(node)));
  return { least: Math.min(...ratios.map((ratio) => Math.max(ratio, 1 / ratio))), page: luminance(behind(document.body)) };
}

const screens = { laptop: { viewport: { width: 1280, height: 800 } }, phone: { viewport: { width: 390, height: 800 }, hasTouch: true } };
const cell = (page, part, name, label) => page.locator(`${part} tbody tr`, { hasText: name }).locator(`[data-label="${label}"]`);

// photograph saves the page into the folder that KVROUTER_PICTURES names, if any, for a person to look at.
async function photograph(page, name, fullPage = true) {
  if (process.env.KVROUTER_PICTURES) await page.screenshot({ path: `${process.env.KVROUTER_PICTURES}/${name}.png`, fullPage });
}

module.exports = { cell, leastContrast, photograph, screens, shows, visit };
