const assert = require('node:assert/strict');
const { createHash } = require('node:crypto');
const { once } = require('node:events');
const fs = require('node:fs');
const http = require('node:http');
const os = require('node:os');
const path = require('node:path');
const { after, before, test } = require('node:test');
const { openBrowser, startRouter, startWorker, stopAll } = require('./fleet.cjs');

const folder = fs.mkdtempSync(path.join(os.tmpdir(), 'kvrouter-cors-'));
const sites = [];
let browser, router, listed, stranger;

// startSite serves an empty page on a port of its own, and so from another origin than the router's.
async function startSite() {
  const site = http.createServer((_, response) => response.setHeader('content-type', 'text/html').end('<title>app</title>'));
  sites.push(site);
  await once(site.listen(0, '127.0.0.1'), 'listening');
  return `http://127.0.0.1:${site.address().port}`;
}

before(async () => {
  [listed, stranger] = [await startSite(), await startSite()];
  const tenants = path.join(folder, 'tenants');
  const keys = [`sha256:${createHash('sha256').update('web-key').digest('hex')}`];
  fs.writeFileSync(tenants, JSON.stringify({ tenants: [{ name: 'web', keys, requests_per_minute: 600 }] }));
  router = await startRouter(path.join(folder, 'state'), [await startWorker('a', '--instant')], '--cors-origin', listed, '--tenants', tenants);
  browser = await openBrowser();
});

after(async () => {
  await browser?.close();
  sites.forEach((site) => site.close());
  stopAll();
  fs.rmSync(folder, { recursive: true, force: true, maxRetries: 5 });
});

// callFrom returns what a script on a page of the origin can see of its call.
async function callFrom(origin, { key = 'web-key', route = '/v1/chat/completions', send = 'json' } = {}) {
  const page = await browser.newPage();
  await page.goto(origin);
  return page.evaluate(async ([url, key, send]) => {
    const headers = { authorization: `Bearer ${key}`, 'x-stainless-lang': 'js' };
    let body = JSON.stringify({ model: 'demo', messages: [{ role: 'user', content: 'Hello' }], max_tokens: 4, stream: true });
    if (send === 'form') {
      body = new FormData();
      body.append('file', new Blob([new Uint8Array(64000)], { type: 'audio/wav' }), 'speech.wav');
      body.append('model', 'demo');
    } else if (send === 'gzip') {
      body = await new Response(new Blob([body]).stream().pipeThrough(new CompressionStream('gzip'))).blob();
      headers['content-encoding'] = 'gzip';
    }
    try {
      const response = await fetch(url, { method: 'POST', headers, body });
      return { status: response.status, headers: Object.fromEntries(response.headers), text: await response.text() };
    } catch (error) {
      return { blocked: error.name };
    }
  }, [router.url + route, key, send]).finally(() => page.close());
}

test('a page of a listed origin reads a stream, and the headers of the router', async () => {
  for (const send of ['json', 'gzip']) {
    const { status, headers, text } = await callFrom(listed, { send });
    assert.equal(status, 200);
    assert.match(text, /^data: \{.*data: \[DONE\]\n\n$/s);
    assert.equal(headers['x-kvrouter-worker'], 'a');
    assert.equal(headers['x-ratelimit-limit-requests'], '600');
    assert.ok(headers['x-request-id']);
  }
});

test('it uploads a recording', async () => {
  const { text } = await callFrom(listed, { route: '/v1/audio/transcriptions', send: 'form' });
  assert.equal(JSON.parse(text).usage.seconds, 2);
});

test('it reads why it was refused', async () => {
  const { status, text } = await callFrom(listed, { key: 'wrong' });
  assert.equal(status, 401);
  assert.match(JSON.parse(text).error.message, /key/);
});

test('the browser stops a page of any other origin', async () => {
  assert.deepEqual(await callFrom(stranger), { blocked: 'TypeError' });
});
