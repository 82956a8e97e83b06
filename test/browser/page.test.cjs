const assert = require('node:assert/strict');
const { createHash } = require('node:crypto');
const fs = require('node:fs');
const os = require('node:os');
const path = require('node:path');
const { after, before, test } = require('node:test');
const { openBrowser, prose, startRouter, startWorker, stopAll } = require('./fleet.cjs');
const { leastContrast, shows, visit } = require('./looks.cjs');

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

test('it follows traffic without a reload, and a request opens its explanation', async (t) => {
  const page = await visit(browser, t, router.page);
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
  await shows(page, 'dialog[open]', 'What helps: put what varies');
  await page.keyboard.press('Escape');
  await page.waitForURL(router.page);
});

test('it shows a problem with its fix, and every name as text', async (t) => {
  const id = '<b>"bold"#?%';
  await router.chat({ ...ask('Hello'), model: `<b>${markup}` }, { 'x-request-id': id });
  const page = await visit(browser, t, router.page);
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
  const page = await visit(browser, t, `${router.page}#${id}`);
  await shows(page, 'dialog[open]', 'never seen before');
  await page.getByRole('button', { name: 'Close' }).click();
  await page.waitForURL(router.page);
  await page.getByLabel('Request id').fill('unheard-of');
  await page.keyboard.press('Enter');
  await shows(page, 'dialog[open]', 'request "unheard-of" is unknown');
});

for (const colorScheme of ['light', 'dark']) {
  test(`it is readable in ${colorScheme}, and fits a phone`, async (t) => {
    const page = await visit(browser, t, router.page, { colorScheme, viewport: { width: 390, height: 800 } });
    await shows(page, '#problems', 'Fix');
    const { least, page: brightness } = await page.evaluate(leastContrast);
    assert.ok(least >= 4.5, `some text has a contrast of ${least}`);
    assert.equal(brightness > 0.5, colorScheme === 'light');
    assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 390);
  });
}

test('it works behind a token, and tells one that is refused from a router that has stopped', async (t) => {
  const tokens = path.join(folder, 'tokens.yaml');
  const allow = (key) => {
    fs.writeFileSync(`${tokens}.new`, `tokens: [{name: reader, role: read, keys: ["sha256:${createHash('sha256').update(key).digest('hex')}"]}]`);
    fs.renameSync(`${tokens}.new`, tokens);
  };
  allow('first');
  const guarded = await startRouter(path.join(folder, 'guarded'), [await startWorker('a', '--instant')], '--admin-tokens', tokens);
  const { id } = await guarded.chat(ask('Hello'));
  const page = await visit(browser, t, guarded.page, { httpCredentials: { username: 'me', password: 'first' } });
  await page.locator('#requests a', { hasText: id }).click();
  await shows(page, 'dialog[open]', 'Candidates');
  allow('second');
  await shows(page, '#link', 'refused the token');
  guarded.stop();
  await shows(page, '#link', 'no answer from the router');
});
