// The workers, and what is wrong with them.

import { chooser, copyable, element, empty, gauge, marked, pill, quiet, table, titled } from './elements.js';
import { compact, whole } from './format.js';

// So many causes of a problem, and workers of a cause, are in sight before a click.
const shownAtFirst = 2;

function causeLine({ cause, workers = [] }) {
  const names = workers.flatMap((id, i) => [i > 0 && ', ', element('b', id)]);
  if (workers.length <= shownAtFirst) return element('p', names, workers.length > 0 && ': ', `${cause}.`);
  return element('details', element('summary', element('b', `${workers.length} workers`), `: ${cause}.`), element('p', names));
}

// problemCard is one kind of problem with one fix, and each worker's own cause.
export function problemCard({ kind, fix, severe, causes, left_out: leftOut }) {
  const lines = causes.map(causeLine);
  const rest = causes.slice(shownAtFirst).reduce((sum, { workers = [] }) => sum + (workers.length || 1), leftOut ?? 0);
  const tone = severe ? 'bad' : 'caution';
  return element(`div.card.problem.${tone}`, pill(kind, tone), element('div',
    lines.slice(0, shownAtFirst),
    rest > 0 && element('details', element('summary', `${whole(rest)} more`), lines.slice(shownAtFirst),
      leftOut > 0 && element('p.quiet', `kvrouter workers lists the other ${whole(leftOut)}.`)),
    element('p', quiet('Fix: '), element('code', fix))));
}

function statePills(w) {
  const others = (w.problems ?? []).filter(({ kind }) => kind !== w.health);
  const cause = w.problems?.find(({ kind }) => kind === w.health)?.cause ?? '';
  return [
    titled(cause, pill(w.health, w.healthy ? 'good' : 'bad')), w.draining && pill('draining', 'caution'),
    w.healthy && w.mode !== 'exact' && pill(w.mode, 'caution'), w.healthy && others.map((p) => titled(p.cause, pill(p.kind, 'caution'))),
  ];
}

function cachedTokens(w) {
  const [cached, capacity] = [w.cached_blocks * w.block_size, w.capacity_blocks * w.block_size];
  return capacity ? gauge(cached / capacity, 'hit', `${compact(cached)} of ${compact(capacity)}`, 'div.gauge.wide') : compact(cached);
}

// The state leaves out what is zero.
const blankWorker = { active_requests: 0, cached_blocks: 0, capacity_blocks: 0, block_size: 0, ejections: 0, model: '', role: 'both' };

export function workerTable(listed, { sort, filtered, severalModels }) {
  if (!listed.length) {
    return empty(filtered ? 'No worker matches.' : 'No worker has joined. Name one with serve --worker, --discover or workers add, or run kvrouter agent beside it.');
  }
  const workers = listed.map((w) => ({ ...blankWorker, ...w }));
  const busiest = Math.max(8, ...workers.map((w) => w.active_requests));
  const sorter = (order, text) => marked({ 'aria-pressed': order === sort }, chooser('sort', order, text));
  const ifJoined = (content) => (w) => !w.absent && content(w);
  const speed = (key) => ifJoined((w) => (w[key] ? compact(w[key]) : '–'));
  return table([
    [sorter('id', 'Worker'), (w) => titled(`${w.engine ?? 'an engine'} at ${w.url}`, copyable(w.id)), 'name'],
    [sorter('state', 'State'), statePills, 'pills'],
    [sorter('requests', 'Open requests'), ifJoined((w) => gauge(w.active_requests / busiest, 'info', whole(w.active_requests))), 'load'],
    severalModels && [sorter('model', 'Model'), (w) => w.model, 'prose'],
    workers.some((w) => w.role !== 'both' || w.peer_address) &&
      ['Role', ifJoined((w) => [w.role, w.peer_address && titled(`others pull from ${w.peer_address}`, quiet(' · peer'))])],
    [sorter('cached', 'Cached tokens'), ifJoined(cachedTokens)],
    [sorter('prefill', 'Prefill/s'), speed('prefill_tokens_per_second'), 'number'],
    [sorter('decode', 'Decode/s'), speed('decode_tokens_per_second'), 'number'],
    workers.some((w) => w.ejections) && [sorter('ejections', 'Ejections'), ifJoined((w) => whole(w.ejections)), 'number'],
    workers.some((w) => w.adapter_count) && ['Adapters', ifJoined((w) => whole(w.adapter_count)), 'number'],
  ], workers);
}
