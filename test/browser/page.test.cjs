const assert = require('node:assert/strict');
const { execFileSync } = require('node:child_process');
const { createHash } = require('node:crypto');
const fs = require('node:fs');
const os = require('node:os');
const path = require('node:path');
const { after, before, test } = require('node:test');
const { binary, openBrowser, prose, startRouter, startWorker, stopAll } = require('./fleet.cjs');

const markup = '<img src=x onerror=alert(1)>';
const folder = fs.mkdtempSync(path.join(os.tmpdir(), 'kvrouter-browser-'));
const ask = (content) => ({ model: 'demo', messages: [{ role: 'user', content }] });
const onA = { 'x-kvrouter-worker': 'a' };
let browser, router;

before(async () => {
  const workers = await Promise.all([startWorker('a', '--instant', '--adapter', `<b>${markup}`), startWorker(markup, '--instant', '--no-events')]);
  router = await startRouter(path.join(folder, 'state'), workers);
  browser = await openBrowser();
});

after(async () => {
  await browser?.close();
  stopAll();
  fs.rmSync(folder, { recursive: true, force: true, maxRetries: 5 });
});

// visit fails the test if the page throws, breaks its policy, raises an alert or reaches another origin.
async function visit(t, url, options = {}) {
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

test('it follows traffic without a reload, and a request opens its explanation', async (t) => {
  const page = await visit(t, router.page);
  await shows(page, '#requests', 'No requests yet');
  await router.chat(ask(prose(1, 400)), onA);
  const { id } = await router.chat(ask(`${prose(1, 200)} ${prose(2, 200)}`), onA);
  await shows(page, '#requests tr:nth-child(2)', 'Never seen');
  await shows(page, '#misses', 'Diverged');
  await page.locator('#hit-chart .column[title*="reused"]').first().waitFor();
  await page.locator('#wait-chart .column[title*="p90"]').first().waitFor();

  const e = await (await fetch(`${router.page}v1/router/requests/${id}`)).json();
  const { prompt_tokens: all } = await (await fetch(`${router.page}v1/router/misses`)).json();
  assert.equal(await page.locator('.figure strong').first().textContent(), `${Math.round((100 * e.delivered_tokens) / all)}%`);
  await page.locator('#requests tr', { hasText: id }).click();
  await shows(page, 'dialog[open]', `diverged from an earlier prompt at token ${e.delivered_tokens}`);
  await shows(page, 'dialog[open]', 'chosen');
  await page.keyboard.press('Escape');
  await page.waitForURL(router.page);
});

test('it shows a problem with its fix, and every name as text', async (t) => {
  const id = '<b>"bold"#?%';
  await router.chat({ ...ask('Hello'), model: `<b>${markup}` }, { 'x-request-id': id });
  const page = await visit(t, router.page);
  await shows(page, '#problems', `${markup}: vLLM was started without KV events`);
  await shows(page, '#problems code', '--kv-events-config');
  await shows(page, '#workers', markup);
  await shows(page, '#adapters', `<b>${markup}`);
  await page.locator('#requests a', { hasText: id }).click();
  await shows(page, 'dialog[open] dd', `<b>${markup}`);
  assert.equal(await page.locator('main img, dialog img').count(), 0);
});

test('an id can be searched for or linked to, and an unknown one says so', async (t) => {
  const { id } = await router.chat(ask(prose(3, 100)), onA);
  const page = await visit(t, `${router.page}#${id}`);
  await shows(page, 'dialog[open]', 'never seen before');
  await page.getByRole('button', { name: 'Close' }).click();
  await page.waitForURL(router.page);
  await page.getByLabel('Request id').fill('unheard-of');
  await page.keyboard.press('Enter');
  await shows(page, 'dialog[open]', 'request "unheard-of" is unknown');
});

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

for (const colorScheme of ['light', 'dark']) {
  test(`it is readable in ${colorScheme}, and fits a phone`, async (t) => {
    const page = await visit(t, router.page, { colorScheme, viewport: { width: 390, height: 800 } });
    await shows(page, '#problems', 'Fix');
    const { least, page: brightness } = await page.evaluate(leastContrast);
    assert.ok(least >= 4.5, `some text has a contrast of ${least}`);
    assert.equal(brightness > 0.5, colorScheme === 'light');
    assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 390);
  });
}

test('it works behind a token, and says when the router stops answering', async (t) => {
  const printed = execFileSync(binary, ['keygen']).toString();
  const hash = printed.match(/sha256:\w+/)[0];
  const key = printed.split(/\s+/).find((word) => hash.endsWith(createHash('sha256').update(word).digest('hex')));
  fs.writeFileSync(path.join(folder, 'tokens.yaml'), `tokens: [{name: reader, role: read, keys: ["${hash}"]}]`);
  const guarded = await startRouter(path.join(folder, 'guarded'), [await startWorker('a', '--instant')], '--admin-tokens', path.join(folder, 'tokens.yaml'));
  const { id } = await guarded.chat(ask('Hello'));
  const page = await visit(t, guarded.page, { httpCredentials: { username: 'me', password: key } });
  await page.locator('#requests a', { hasText: id }).click();
  await shows(page, 'dialog[open]', 'Candidates');
  guarded.stop();
  await shows(page, '#link', 'no answer from the router');
});
