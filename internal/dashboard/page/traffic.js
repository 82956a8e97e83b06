// The figures, charts and tables of this replica's requests.

import { chooser, element, empty, gauge, marked, meter, pill, quiet, sized, table, titled } from './elements.js';
import { causeOf, clock, compact, duration, percent, whole } from './format.js';

const hitRate = (t) => percent(t.reused_tokens, t.prompt_tokens);

// spread warns that one rate stands for models that differ.
function spread(models) {
  const rates = models.filter((m) => m.prompt_tokens).map((m) => m.reused_tokens / m.prompt_tokens);
  return Math.max(...rates) - Math.min(...rates) >= 0.01 && `${percent(Math.min(...rates), 1)} to ${percent(Math.max(...rates), 1)} by model`;
}

export function figures(state) {
  const { total, models } = state.timeline;
  const { fleet } = state;
  return [
    ['Cache hit rate', hitRate(total),
      total.prompt_tokens ? [spread(models ?? []), `${percent(total.available_tokens, total.prompt_tokens)} was available`] : ['no prompts']],
    ['Time to first token', duration(total.first_token_p50_seconds),
      total.first_token_p50_seconds ? ['median', `p90 is ${duration(total.first_token_p90_seconds)}`] : ['no streams']],
    ['Requests per second', compact(total.rate), [`ended in the last ${state.rate_seconds} s`]],
    ['Failed requests', whole(total.errors),
      [`of ${whole(total.requests)}`, total.cut && `${whole(total.cut)} cut`, total.resumed && `${whole(total.resumed)} resumed`], total.errors > 0],
    ['Healthy workers', `${fleet.healthy} of ${fleet.workers}`,
      [`${whole(fleet.requests)} open`, `${whole(fleet.queued)} queued`, `${fleet.exact} exact`], fleet.healthy < fleet.workers],
  ].map(([name, value, notes, alarming]) => element('div.card.figure',
    element('p.quiet', name), element(alarming ? 'strong.alarm' : 'strong', value), element('p.quiet', notes.filter(Boolean).join(' · '))));
}

const alarming = (when, text) => (when ? element('span.alarm', text) : text);

// trafficColumns are the same figures for a model and for a tenant.
const trafficColumns = (rows) => [
  ['Hit rate', (t) => gauge(t.reused_tokens / t.prompt_tokens, 'hit', hitRate(t))],
  ['Available', (t) => percent(t.available_tokens, t.prompt_tokens), 'number'],
  ['First token', (t) => duration(t.first_token_p50_seconds), 'number'],
  ['p90', (t) => duration(t.first_token_p90_seconds), 'number'],
  ['Per second', (t) => compact(t.rate), 'number'],
  ['Requests', (t) => whole(t.requests), 'number'],
  ['Failed', (t) => alarming(t.errors, whole(t.errors)), 'number'],
  ...[['Resumed', 'resumed'], ['Split', 'split'], ['Pulled', 'pulled']].map(([heading, key]) =>
    rows.some((t) => t[key]) && [heading, (t) => whole(t[key]), 'number']),
];

export const modelTable = (models) => table([
  ['Model', (m) => (m.name ? chooser('model', m.name, m.name) : quiet('not known')), 'name'],
  ['Healthy workers', ({ fleet }) => (fleet.workers ? alarming(fleet.healthy < fleet.workers, `${fleet.healthy} of ${fleet.workers}`) : '–'), 'number'],
  ['Open', (m) => whole(m.fleet.requests), 'number'],
  ['Queued', (m) => whole(m.fleet.queued), 'number'],
  ...trafficColumns(models),
], models);

export const tenantTable = (tenants) =>
  table([['Tenant', (t) => (t.name ? chooser('tenant', t.name, t.name) : quiet('not known')), 'name'], ...trafficColumns(tenants)], tenants);

// roundUp returns the least of 1, 2, 4, 6 and 10 times a power of ten that holds a value.
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 4, 6, 10].find((factor) => factor * power >= value * 0.999);
}

// chart draws a pale bar and a solid one for each step. bars gives their values and their words.
function chart(timeline, top, format, bars) {
  const span = timeline.step_seconds * timeline.points.length;
  const ago = (seconds) => (seconds >= 120 || seconds === 60 ? `${seconds / 60} min ago` : `${seconds} s ago`);
  return [
    element('div.axis.y', [format(top), format(top / 2), '0'].map((label) => element('span', label))),
    element('div.plot', timeline.points.map(bars).map(([pale, solid, words]) =>
      titled(pale ? words : '', element('div.column', sized('div.pale', 'height', pale / top), sized('div', 'height', solid / top))))),
    element('div.axis.x', [ago(span), ago(span / 2), 'now'].map((label) => element('span', label))),
  ];
}

export function hitChart(timeline) {
  if (!timeline.total.prompt_tokens) return empty('No prompts yet.');
  return chart(timeline, 1, (share) => percent(share, 1), ({ prompt_tokens: all, available_tokens: available, reused_tokens: reused }) =>
    [available / all, reused / all, `${percent(reused, all)} reused and ${percent(available, all)} available, of ${whole(all)} tokens`]);
}

export function waitChart(timeline) {
  const longest = Math.max(...timeline.points.map((point) => point.first_token_p90_seconds));
  if (!longest) return empty('No streamed requests yet.');
  return chart(timeline, roundUp(longest), duration, ({ first_token_p50_seconds: median, first_token_p90_seconds: p90 }) =>
    [p90, median, `median ${duration(median)}, p90 ${duration(p90)}`]);
}

// misses takes the largest first, and gives the advice for the first that has any.
export function misses(totals) {
  const all = totals.reduce((sum, { tokens }) => sum + tokens, 0);
  if (!all) return empty('No misses yet.');
  const helped = totals.find(({ advice }) => advice);
  return [
    ...totals.map(({ cause, tokens, advice }) => [
      titled(advice, element('span', causeOf(cause)[0])), meter('div.meter', [[tokens / totals[0].tokens, causeOf(cause)[1]]]),
      element('span.number.quiet', compact(tokens)), element('span.number', percent(tokens, all))]),
    helped && element('p.quiet', `${causeOf(helped.cause)[0]}: ${helped.advice}.`),
  ];
}

export function usageTable(usage) {
  const count = (heading, key) => [heading, (u) => whole(u[key]), 'number'];
  return table([
    ['Tenant', (u) => u.tenant || '–', 'name'], ['Model', (u) => u.model || '–', 'prose'], ['Adapter', (u) => u.adapter || '–', 'prose'],
    count('Requests', 'requests'), count('Refused with 429', 'refused'), count('Prompt tokens', 'prompt_tokens'),
    count('Cached', 'cached_tokens'), count('Output tokens', 'output_tokens'), count('Estimated', 'estimated_tokens'),
  ], usage);
}

function outcome(r) {
  if (r.cut) return pill('Cut', 'bad');
  return [r.status === 200 ? pill(...causeOf(r.cause)) : pill(`Status ${r.status}`, 'bad'), r.notes?.map((note) => pill(note, 'info'))];
}

export function requestTable(requests) {
  if (!requests.length) return empty('No requests yet.');
  const reused = (r) => r.prompt_tokens - r.missed_tokens;
  return table([
    ['Request', (r) => marked({ href: `#${encodeURIComponent(r.id)}` }, element('a.id', r.id)), 'name'],
    ['Time', (r) => quiet(clock(r.time))],
    ['Model', (r) => r.model || '–', 'prose'],
    requests.some((r) => r.tenant) && ['Tenant', (r) => r.tenant || '–', 'prose'],
    ['Worker', (r) => r.worker || '–', 'prose.long'],
    ['Prompt', (r) => (r.worker ? whole(r.prompt_tokens) : '–'), 'number'],
    ['Reused', (r) => (r.cause === 'not_served' ? '–' : gauge(reused(r) / r.prompt_tokens, 'hit', percent(reused(r), r.prompt_tokens)))],
    ['First token', (r) => duration(r.first_token_seconds), 'number'],
    ['Outcome', outcome, 'pills'],
  ], requests);
}
