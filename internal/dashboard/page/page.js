// The status page: what the operator has chosen, the polling, and which part shows what.

import { adapterTable, sideTable } from './adapters.js';
import { byID, element, empty, hold, marked, show } from './elements.js';
import { explanation } from './explanation.js';
import { problemCard, workerTable } from './fleet.js';
import { partOf } from './format.js';
import { figures, hitChart, misses, modelTable, requestTable, tenantTable, usageTable, waitChart } from './traffic.js';

const pollMilliseconds = 1000;

// The choices are in the address, so that a view can be linked to. Each has a control whose id is choose-NAME.
const choices = new URLSearchParams(location.search);
const chosen = (name) => choices.get(name) ?? (name === 'sort' ? 'state' : '');
const controls = [...document.querySelectorAll('[id^=choose-]')];

function choose(name, value) {
  if (value) choices.set(name, value);
  else choices.delete(name);
  history.replaceState(null, '', Object.assign(new URL(document.URL), { search: choices }));
  workerOrder = [];
  refresh();
}

function showChoices(state) {
  for (const [name, names] of [['model', state.model_names ?? []], ['tenant', state.tenant_names ?? []]]) {
    const values = [...new Set(['', ...names, chosen(name)])];
    show(`choose-${name}`, values.map((value) => marked({ value }, element('option', value || `All ${name}s`))));
    byID(`choose-${name}`).hidden = values.length === 1;
  }
  for (const control of controls) {
    if (control.value !== chosen(control.name)) control.value = chosen(control.name);
  }
}

const [workersHeld, requestsHeld] = [hold('workers'), hold('requests')];
let workerOrder = [];

function showWorkers({ workers = [], matching_workers: matching, fleet, models = [] }) {
  if (workersHeld()) {
    const place = (w) => workerOrder.indexOf(w.id) + 1 || workerOrder.length + 1;
    workers.sort((a, b) => place(a) - place(b));
  }
  workerOrder = workers.map((w) => w.id);
  const view = { sort: chosen('sort'), filtered: fleet.workers > 0 || chosen('model'), severalModels: models.filter((m) => m.name).length > 1 };
  show('workers', workerTable(workers, view));
  show('workers-note', partOf(workers.length, fleet.workers) || `all ${fleet.workers}`, workers.length < matching && '; filter to see the others');
}

function showCard(id, wanted, content) {
  byID(id).closest('.card').hidden = !wanted;
  show(id, wanted && content);
}

function render(state) {
  const { problems = [], models = [], adapters = [], sides = [], requests = [], usage = [], timeline } = state;
  const tenants = timeline.tenants ?? [];
  showHeadline(state.headline.text, state.headline.tone);
  showChoices(state);
  show('about', `policy ${state.policy} · replica ${state.replica}`, state.peers > 0 && `, one of ${state.peers + 1}; traffic is this replica's`);
  show('problems', problems.map(problemCard));
  show('figures', figures(state));
  showCard('models', models.length > 1, modelTable(models));
  showCard('tenants', tenants.some((t) => t.name), tenantTable(tenants));
  show('tenants-note', partOf(tenants.length, state.tenant_count));
  show('hit-chart', hitChart(timeline));
  show('wait-chart', waitChart(timeline));
  show('misses', misses(state.misses ?? []));
  showWorkers(state);
  showCard('sides', sides.length > 0, sideTable(sides));
  showCard('adapters', adapters.length > 0, adapterTable(adapters));
  show('adapters-note', partOf(adapters.length, state.adapter_count));
  showCard('usage', usage.some((u) => u.tenant), usageTable(usage));
  show('usage-note', partOf(usage.length, state.usage_count), ' since this replica started');
  show('requests-note', requestsHeld() ? 'paused while you choose; Esc resumes' : 'choose one to see why it missed');
  if (!requestsHeld()) show('requests', requestTable(requests));
}

function showHeadline(text, tone, stale = false) {
  show('link', text);
  byID('link').className = `pill ${tone}`;
  document.title = tone === 'good' ? 'kvrouter' : `${text} · kvrouter`;
  document.body.classList.toggle('stale', stale);
}

// get fails with words for the operator.
async function get(path) {
  // An address with a password in it cannot be the base of a fetch.
  const response = await fetch(new URL(path, location.origin + location.pathname), {
    signal: AbortSignal.timeout(10_000), headers: { 'X-Requested-With': 'fetch' },
  }).catch(() => { throw new Error('no answer from the router; retrying'); });
  if ([401, 403].includes(response.status)) throw new Error('the router refused the token; reload to give another');
  const body = await response.json().catch(() => undefined);
  if (!response.ok || !body) throw new Error(body?.message ?? `the router answered ${response.status}`);
  return body;
}

async function refresh() {
  const query = choices.toString();
  const unlessOutdated = (use) => (result) => query === choices.toString() && use(result);
  await get(`status/state.json?${query}`).then(unlessOutdated(render), unlessOutdated((error) => showHeadline(error.message, 'bad', true)));
}

async function poll() {
  try {
    if (!document.hidden) await refresh();
  } finally {
    setTimeout(poll, pollMilliseconds);
  }
}

function chosenID() {
  try {
    return decodeURIComponent(location.hash.slice(1));
  } catch {
    return location.hash.slice(1);
  }
}

async function followAddress() {
  const id = chosenID();
  const dialog = byID('explanation');
  if (!id) return dialog.close();
  const content = await get(`v1/router/requests/${encodeURIComponent(id)}`).then(explanation, (error) => [empty(error.message)]);
  if (id !== chosenID()) return;
  byID('explanation-title').replaceChildren('Request ', element('span.id', id));
  byID('explanation-body').replaceChildren(...content);
  if (!dialog.open) dialog.showModal();
}

// copy goes through the selection, because a browser has no clipboard API on a plain HTTP address.
function copy(button) {
  getSelection().selectAllChildren(button.previousSibling);
  if (!document.execCommand('copy')) return;
  getSelection().removeAllRanges();
  button.animate({ color: ['var(--green)', 'var(--green)'], scale: [1.5, 1] }, 600);
}

for (const control of controls) control.addEventListener('input', () => choose(control.name, control.value));
addEventListener('click', ({ target }) => {
  if (target.dataset.choice) choose(target.dataset.choice, target.value);
  if (target.matches('button.copy')) copy(target);
});
byID('find').addEventListener('submit', (event) => {
  event.preventDefault();
  location.hash = encodeURIComponent(byID('find-id').value.trim());
});
byID('requests').addEventListener('click', ({ target }) => {
  if (!target.closest('a') && getSelection().isCollapsed) target.closest('tr')?.querySelector('a')?.click();
});
byID('close').addEventListener('click', () => byID('explanation').close());
byID('explanation').addEventListener('close', () => {
  if (!byID('explanation').open) history.replaceState(null, '', new URL(location.pathname + location.search, document.URL));
});
addEventListener('hashchange', followAddress);
followAddress();
poll();
