// Starts bin/kvrouter's router and simulated workers on loopback, and a browser to look at them.

const { execFileSync, spawn } = require('node:child_process');
const path = require('node:path');
const { setTimeout: sleep } = require('node:timers/promises');
const { chromium } = require('playwright-core');

const binary = process.env.KVROUTER_BIN ?? path.join(__dirname, '../../bin/kvrouter');
const anyPort = '127.0.0.1:0';

const children = [];
const stopAll = () => children.forEach((child) => child.kill('SIGKILL'));
process.on('exit', stopAll);

// start returns once the command has printed something that matches.
function start(args, pattern) {
  const child = spawn(binary, args, { stdio: ['ignore', 'pipe', 'pipe'] });
  children.push(child);
  return new Promise((resolve, reject) => {
    let output = '';
    const read = (data) => {
      const match = (output += data).match(pattern);
      if (match) resolve({ child, text: match[0] });
    };
    child.stdout.on('data', read);
    child.stderr.on('data', read);
    child.on('error', reject).on('exit', () => reject(new Error(`kvrouter ${args[0]} ended:\n${output}`)));
  });
}

async function startEngine(...flags) {
  const { child, text: url } = await start(['sim', '--listen', anyPort, ...flags], /http:\/\/127\.0\.0\.1:\d+(?=\D)/);
  return { url, stop: () => child.kill('SIGKILL') };
}

const startWorker = async (name, ...flags) => `${(await startEngine(...flags)).url},name=${name}`;

// A router opens its ports before it has heard from its workers.
async function awaitReady(admin) {
  for (const deadline = Date.now() + 60_000; ; await sleep(20)) {
    const response = await fetch(`http://${admin}/readyz`);
    const words = await response.text();
    if (response.ok) return;
    if (Date.now() > deadline) throw new Error(`the router is not ready: ${words}`);
  }
}

async function startRouter(stateDir, workers, ...flags) {
  const { child, text } = await start([
    'serve', '--http', anyPort, '--admin', anyPort, '--grpc', anyPort, '--log-format', 'json', '--state-dir', stateDir,
    '--ready-timeout', '30s', ...workers.flatMap((spec) => ['--worker', spec]), ...flags,
  ], /\{.*"msg":"serving".*\n/);
  const { http, admin } = JSON.parse(text);
  await awaitReady(admin);
  return {
    page: `http://${admin}/`,
    url: `http://${http}`,
    stop: () => child.kill('SIGKILL'),
    async admin(route, body) {
      const response = await fetch(`http://${admin}${route}`, body && { method: 'POST', body: JSON.stringify(body) });
      if (!response.ok) throw new Error(`${route}: ${await response.text()}`);
      return response.json();
    },
    // chat returns the request's id and the reply's text.
    async chat(body, headers = {}) {
      const response = await fetch(`http://${http}/v1/chat/completions`, {
        method: 'POST', headers, body: JSON.stringify({ max_tokens: 4, stream: true, ...body }),
      });
      const events = (await response.text()).split('\n').filter((line) => /^data: \{.*\}$/.test(line)).map((line) => JSON.parse(line.slice(6)));
      return { id: response.headers.get('x-request-id'), text: events.map((event) => event.choices?.[0]?.delta.content ?? '').join('') };
    },
  };
}

function openBrowser() {
  return chromium.launch({
    executablePath: process.env.CHROMIUM || execFileSync('sh', ['-c', 'command -v chromium']).toString().trim(),
    args: ['--disable-gpu', '--disable-quic', '--disable-background-networking', '--disable-component-update', '--disable-sync'],
  });
}

// newRandom returns a seeded source of whole numbers below a limit.
function newRandom(seed) {
  return (limit) => Math.floor(((seed = (Math.imul(seed, 1664525) + 1013904223) >>> 0) / 2 ** 32) * limit);
}

const words = 'the a of and to in that is for with time work people number change value order place small large'.split(' ');

function prose(seed, count) {
  const random = newRandom(seed);
  return `Note ${seed}: ${Array.from({ length: count }, () => words[random(words.length)]).join(' ')}.`;
}

async function eventually(holds) {
  for (const deadline = Date.now() + 60_000; !(await holds()); await sleep(50)) {
    if (Date.now() > deadline) throw new Error(`waited in vain for ${holds}`);
  }
}

module.exports = { eventually, newRandom, openBrowser, prose, startEngine, startRouter, startWorker, stopAll };
