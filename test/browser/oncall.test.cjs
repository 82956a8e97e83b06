// The page as an operator meets it on a bad day: 40 workers with the names of pods, two models and two tenants.

const assert = require('node:assert/strict');
const { createHash } = require('node:crypto');
const fs = require('node:fs');
const http = require('node:http');
const os = require('node:os');
const path = require('node:path');
const { after, before, test } = require('node:test');
const { eventually, openBrowser, prose, startEngine, startRouter, stopAll } = require('./fleet.cjs');
const { cell, leastContrast, photograph, screens, shows, visit } = require('./looks.cjs');

const folder = fs.mkdtempSync(path.join(os.tmpdir(), 'kvrouter-browser-'));
const [warm, cold] = ['meta-llama/Llama-3.1-8B-Instruct', 'Qwen/Qwen3-32B'];
const pod = (n) => `inference-prod-us-east-1-vllm-decode-h100-7c9d8f6b54-x${String(n).padStart(4, '0')}`;
const [busiest, cutter, starting, locked] = [30, 37, 38, 39].map(pod);
let browser, router, refuser;

const ask = (tenant, model, seed, headers) => router.chat(
  { model, max_tokens: 8, messages: [{ role: 'user', content: prose(seed, 300) }] }, { authorization: `Bearer ${tenant}`, ...headers });

before(async () => {
  // It stands for an engine that is loading its weights, and under /locked for one that wants a key.
  refuser = http.createServer((request, response) => response.writeHead(request.url.startsWith('/locked') ? 401 : 503).end());
  await new Promise((resolve) => refuser.listen(0, '127.0.0.1', resolve));
  const refusing = `http://127.0.0.1:${refuser.address().port}`;
  // Many workers share a simulated engine, since 40 processes would take long to start.
  const engines = await Promise.all([[warm], [cold], [cold, '--fault', 'cut']].map((flags) => startEngine('--instant', '--model', ...flags)));
  const urls = [...Array(33).fill(engines[0].url), ...Array(4).fill(engines[1].url), engines[2].url, refusing, `${refusing}/locked`];
  const tenants = ['acme', 'globex'].map((name) => ({ name, keys: [`sha256:${createHash('sha256').update(name).digest('hex')}`], permissions: ['pin'] }));
  fs.writeFileSync(path.join(folder, 'tenants.yaml'), JSON.stringify({ tenants }));
  router = await startRouter(path.join(folder, 'state'), urls.map((url, n) => `${url},name=${pod(n)}`),
    '--tenants', path.join(folder, 'tenants.yaml'), '--ready-timeout', '1ms', '--no-resume-streams');
  await eventually(async () => (await router.admin('/v1/router/workers')).workers.filter((w) => w.mode === 'exact' || w.absent).length === 40);
  for (let i = 0; i < 10; i++) await ask('acme', warm, 1, { 'x-kvrouter-worker': pod(0) });
  for (let i = 0; i < 9; i++) await ask('globex', cold, 1000 * (i + 1), { 'x-kvrouter-worker': pod(33) });
  await ask('globex', cold, 7, { 'x-kvrouter-worker': cutter, 'x-request-id': 'the-cut-one' });
  for (let i = 0; i < 7; i++) {
    await router.admin('/v1/router/reservations', { model: warm, tenant: 'acme', prompt: 'Hello', worker_ids: [busiest], ttl_seconds: 3600 });
  }
  browser = await openBrowser();
});

after(async () => {
  await browser?.close();
  stopAll();
  refuser.close();
  fs.rmSync(folder, { recursive: true, force: true, maxRetries: 5 });
});

const names = (page) => page.locator('#workers td.name').allTextContents();
const figure = (page, name) => page.locator('.figure', { hasText: name });

for (const [screen, options] of Object.entries(screens)) {
  async function open(t) {
    const page = await visit(browser, t, router.page, { ...options, permissions: ['clipboard-read'] });
    await shows(page, '#workers', busiest);
    return page;
  }

  test(`${screen}: workers that never came are counted, each with its own cause`, async (t) => {
    const page = await open(t);
    await photograph(page, screen);
    await shows(page, '#link', '2 of 40 workers out of service');
    await shows(page, '.figure', '38 of 40');
    const card = page.locator('#problems .problem', { hasText: 'unreachable' });
    assert.match(await card.locator('p', { hasText: starting }).innerText(), /503/);
    assert.match(await card.locator('p', { hasText: locked }).innerText(), /401/);
    assert.ok((await page.evaluate(leastContrast)).least >= 4.5);
    assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), options.viewport.width);
  });

  test(`${screen}: figures are by model and tenant, a cut stream has failed, and the rate names its window`, async (t) => {
    const page = await open(t);
    assert.match(await cell(page, '#models', warm, 'Hit rate').innerText(), /^(8\d|90)%$/);
    assert.match(await cell(page, '#models', cold, 'Hit rate').innerText(), /^\d%$/);
    assert.match(await figure(page, 'Cache hit rate').innerText(), /\d% to \d\d% by model/);
    assert.equal(await cell(page, '#tenants', 'globex', 'Failed').innerText(), '1');
    assert.match(await figure(page, 'Failed requests').innerText(), /1\s+of 2\d · 1 cut/);
    assert.match(await figure(page, 'Requests per second').innerText(), /last 10 s/);
    await page.getByLabel('Which requests').selectOption('failed');
    await eventually(async () => await page.locator('#requests tbody tr').count() === 1);
    assert.equal(await cell(page, '#requests', 'the-cut-one', 'Outcome').innerText(), 'Cut');

    await page.locator('#models button', { hasText: cold }).click();
    await shows(page, '.figure', '5 of 5');
    await page.getByLabel('Tenant', { exact: true }).selectOption('acme');
    await page.reload();
    await shows(page, '.figure', 'no prompts');
  });

  test(`${screen}: the worst and the busiest come first, and workers can be sorted and filtered`, async (t) => {
    const page = await open(t);
    const listed = await names(page);
    const healthy = await page.locator('#workers tbody tr:not(:has(.bad, .caution)) td.name').allTextContents();
    assert.deepEqual([listed.length, listed[0], listed[1], healthy[0]], [40, starting, locked, busiest]);
    await page.getByLabel('Sort workers').selectOption('id');
    await eventually(async () => (await names(page))[0] === pod(0));
    await page.getByLabel('Filter workers').fill('unreachable X0039');
    await eventually(async () => (await names(page)).join() === locked);
  });

  test(`${screen}: a long name is whole, beside its load, and can be copied`, async (t) => {
    const page = await open(t);
    await page.getByLabel('Sort workers').selectOption('requests');
    await eventually(async () => (await names(page))[0] === busiest);
    const [name, load] = ['Worker', 'Open requests'].map((label) => cell(page, '#workers', busiest, label));
    await name.scrollIntoViewIfNeeded();
    for (const part of [name, load]) {
      assert.ok(await part.evaluate((node) => node.scrollWidth <= node.clientWidth && node.getBoundingClientRect().right <= innerWidth));
    }
    assert.equal(await load.innerText(), '7');
    await page.getByLabel(`Copy ${busiest}`).click();
    assert.equal(await page.evaluate(() => navigator.clipboard.readText()), busiest);
  });

  test(`${screen}: the table of requests goes on after Esc`, async (t) => {
    const page = await open(t);
    const link = page.locator('#requests a').first();
    await (options.hasTouch ? link.tap() : link.hover().then(() => shows(page, '#requests-note', 'paused')).then(() => link.press('Enter')));
    await shows(page, 'dialog[open]', 'Received');
    await page.keyboard.press('Escape');
    await shows(page, '#requests-note', 'choose one');
    const other = await router.chat({ model: warm, messages: [] }); // it has no key, so it counts for no model and no tenant
    await shows(page, '#requests', other.id);
  });

  test(`${screen}: the header says when the whole fleet is down`, async (t) => {
    const engine = await startEngine('--instant');
    const lone = await startRouter(path.join(folder, screen), [engine.url]);
    t.after(lone.stop);
    const page = await visit(browser, t, lone.page, options);
    await shows(page, '#link.good', 'live');
    engine.stop();
    await shows(page, '#link.bad', 'down: no worker is healthy');
    await shows(page, '#problems', 'refuses connections');
    assert.match(await page.title(), /^down/);
  });
}
