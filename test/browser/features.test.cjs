// What the page shows of roles, splits, canaries, aliases, ejections, resumed streams and the router's own problems.

const assert = require('node:assert/strict');
const fs = require('node:fs');
const os = require('node:os');
const path = require('node:path');
const { after, before, test } = require('node:test');
const { eventually, openBrowser, prose, startRouter, startWorker, stopAll } = require('./fleet.cjs');
const { cell, photograph, screens, shows, visit } = require('./looks.cjs');

const folder = fs.mkdtempSync(path.join(os.tmpdir(), 'kvrouter-browser-'));
let browser, router;

const ask = (model, seed, headers) => router.chat({ model, max_tokens: 8, messages: [{ role: 'user', content: prose(seed, 100) }] }, headers);

// writeAdapter returns the URI of an adapter whose one tensor holds the bytes of its name.
function writeAdapter(name) {
  const dir = path.join(folder, name);
  const header = JSON.stringify({ 'lora_A.weight': { dtype: 'U8', shape: [name.length], data_offsets: [0, name.length] } });
  const length = Buffer.alloc(8);
  length.writeUInt32LE(header.length);
  fs.mkdirSync(dir);
  fs.writeFileSync(path.join(dir, 'adapter_config.json'), JSON.stringify({ peft_type: 'LORA', r: 8, base_model_name_or_path: 'demo' }));
  fs.writeFileSync(path.join(dir, 'adapter_model.safetensors'), Buffer.concat([length, Buffer.from(header + name)]));
  return `file://${dir}`;
}

before(async () => {
  const [good, cutting, prefill, decode] = await Promise.all([
    startWorker('good', '--instant'), startWorker('cutting', '--instant', '--fault', 'cut'),
    startWorker('first-leg', '--instant', '--model', 'big', '--role', 'prefill'), startWorker('last-leg', '--instant', '--model', 'big', '--role', 'decode'),
  ]);
  const list = path.join(folder, 'workers');
  fs.writeFileSync(list, good);
  router = await startRouter(path.join(folder, 'state'), [cutting, `${prefill},role=prefill`, `${decode},role=decode`],
    '--discover', `file://${list}`, '--split', 'always');
  fs.rmSync(list);
  let seed = 0;
  await eventually(async () => {
    await ask('demo', seed++);
    return (await router.admin('/v1/router/workers')).workers.some((w) => w.ejections > 0);
  });
  await router.admin('/v1/loras', { lora_name: 'sql', source: { uri: writeAdapter('one') } });
  await router.admin('/v1/loras', { lora_name: 'sql', source: { uri: writeAdapter('two') }, canary_percent: 100 });
  await router.admin('/v1/aliases', { name: 'chat', targets: [{ model: 'demo', weight: 3 }, { model: 'big', weight: 1 }] });
  await ask('sql', 1, { 'x-kvrouter-worker': 'good' });
  await ask('big', 2, { 'x-request-id': 'the-split-one' });
  browser = await openBrowser();
});

after(async () => {
  await browser?.close();
  stopAll();
  fs.rmSync(folder, { recursive: true, force: true, maxRetries: 5 });
});

for (const [screen, options] of Object.entries(screens)) {
  test(`${screen}: it shows roles, splits, sides, ejections, resumes and a source that is down`, async (t) => {
    const page = await visit(browser, t, router.page, options);
    await shows(page, '#problems', 'discovery_down');
    await shows(page, '#link', 'router problem: discovery_down');
    await photograph(page, `${screen}-features`);
    const text = (...where) => cell(page, ...where).innerText();
    assert.equal(await text('#workers', 'first-leg', 'Role'), 'prefill');
    assert.match(await text('#workers', 'cutting', 'Ejections'), /^[1-9]/);
    assert.match(await text('#models', 'demo', 'Resumed'), /^[1-9]/);
    assert.equal(await text('#models', 'big', 'Split'), '1');
    assert.deepEqual([await text('#sides', 'canary', 'Share'), await text('#sides', 'canary', 'Requests')], ['100%', '1']);
    assert.equal(await text('#sides', 'big', 'Share'), '25%');
    await shows(page, '#adapters .pill', 'canary');
    await page.locator('#requests tr', { hasText: 'the-split-one' }).locator('.pill', { hasText: 'split' }).click();
    await shows(page, 'dialog[open]', 'Candidates for the prefill leg');
    await photograph(page, `${screen}-request`, false);
    assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), options.viewport.width);
  });
}
