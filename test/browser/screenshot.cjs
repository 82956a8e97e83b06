// Saves the status page, after a minute of conversations with simulated workers. It takes the picture's path.

const fs = require('node:fs');
const os = require('node:os');
const path = require('node:path');
const { setTimeout: sleep } = require('node:timers/promises');
const { newRandom, openBrowser, prose, startRouter, startWorker, stopAll } = require('./fleet.cjs');

const adapters = ['support-bot', 'sql-writer', 'legal-review'];
const users = 14;
// Past a minute, the charts change to steps of 10 seconds.
const seconds = 42;

// converse asks about one of a few dozen documents at a time, until told to stop.
async function converse(router, user, stopped) {
  const random = newRandom(7919 * user + 1);
  for (await sleep(random(1500)); !stopped.aborted;) {
    const document = random(48);
    const model = document % 4 === 0 ? adapters[document % 3] : 'llama-3.1-8b';
    const messages = [{ role: 'system', content: prose(document, 2500 + 110 * document) }];
    const salt = random(16) === 0 ? { cache_salt: 'private' } : {};
    for (let turns = 2 + random(5); turns > 0 && !stopped.aborted; turns--) {
      messages.push({ role: 'user', content: prose(100 + random(1e6), 40 + random(300)) });
      const { text } = await router.chat({ model, messages, max_tokens: 40 + random(80), ...salt });
      messages.push({ role: 'assistant', content: text });
      await sleep(random(400));
    }
  }
}

async function main(picture) {
  const folder = fs.mkdtempSync(path.join(os.tmpdir(), 'kvrouter-screenshot-'));
  const browser = await openBrowser();
  try {
    const flags = ['--model', 'llama-3.1-8b', '--cache-tokens', '64000', '--adapter', adapters.join()];
    const router = await startRouter(folder, await Promise.all([1, 2, 3, 4].map((n) => startWorker(`gpu-${n}`, ...flags))));
    const page = await browser.newPage({ viewport: { width: 1280, height: 1100 } });
    await page.goto(router.page);
    const stop = new AbortController();
    const traffic = Promise.all(Array.from({ length: users }, (_, user) => converse(router, user, stop.signal)));
    await sleep(1000 * seconds);
    const height = await page.evaluate(() => document.querySelector('#requests tr:nth-child(4)').getBoundingClientRect().bottom);
    await page.screenshot({ path: picture, clip: { x: 0, y: 0, width: 1280, height } });
    stop.abort();
    await traffic;
  } finally {
    await browser.close();
    stopAll();
    fs.rmSync(folder, { recursive: true, force: true, maxRetries: 5 });
  }
}

main(process.argv[2]);
