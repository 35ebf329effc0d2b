// Hosts Netron's view: no files, no network, and a model that is handed over ready made.

import { View } from './view.js';
import { Scopes } from './scopes.js';
import { netronModel } from './model.js';

const LAYOUT_WORKER = `onmessage = ({ data }) => {
  dagre.layout(data.nodes, data.edges, data.layout, data.state);
  postMessage(data);
};`;
const element = (id) => document.getElementById(id);

function host({ files, link }) {
  const dagre = files['dagre.js'].replace(/^export .*/m, '');
  return new Proxy({
    window,
    document,
    type: 'Notebook',
    save: null,
    worker: () => new Worker(link(dagre + LAYOUT_WORKER)),
    exception: (error) => console.error(error),
    // Netron cancels a slow layout when this resolves.
    message: (text) => {
      element('nk-notice').textContent = text ?? '';
      return new Promise(() => {});
    },
  }, { get: (known, name) => (name in known ? known[name] : () => {}) });
}

function buildPage(files) {
  const page = new DOMParser().parseFromString(files['index.html'], 'text/html');
  document.head.insertAdjacentHTML('beforeend', `<style>${files['grapher.css']}</style>`);
  document.head.append(...page.querySelectorAll('style'));
  document.body.replaceChildren(...['target', 'sidebar', 'toolbar'].map((id) => page.getElementById(id)));
  document.body.insertAdjacentHTML('afterbegin', files['controls.html']); // so that Tab reaches the search first
  element('sidebar-closebutton').removeAttribute('href');
  // Netron takes the focus whenever it draws, which would pull it out of the cell being typed in.
  const target = element('target');
  target.focus = () => {};
  target.tabIndex = -1;
}

// What a search finds, kept apart: operators, inputs and outputs, names of nodes, and weights.
function found({ nodes, inputs, outputs }, query) {
  const wanted = query.toLowerCase();
  const isNamed = (name) => name.toLowerCase().includes(wanted);
  const ends = new Set([...inputs.map(([name]) => name), ...outputs].filter(isNamed));
  const kinds = [
    ['operator', '#ffd54a', (node) => node.op.toLowerCase() === wanted],
    ['input or output', '#8fd6c0', (node) => node.inputs.some((name) => ends.has(name)) || node.outputs.some(([name]) => ends.has(name))],
    ['name', '#ffb380', (node) => isNamed(node.name) || node.outputs.some(([name]) => isNamed(name) && !ends.has(name))],
    ['weight', '#a8d4f5', (node) => node.inputs.some((input) => typeof input !== 'string' && isNamed(input[0]))],
  ];
  const marks = kinds.map(([label, fill, matches]) => ({ label, fill, text: '#000', nodes: nodes.flatMap((node, index) => (matches(node) ? [index] : [])) }));
  return marks.filter((mark) => mark.nodes.length);
}

class Viewer {
  constructor(view, live) {
    this.view = view;
    this.live = live;
    this.queue = Promise.resolve();
    element('nk-search').addEventListener('keydown', (event) => {
      event.stopPropagation();
      if (event.key === 'Enter') this.later(() => this.search(event.target.value));
    });
    addEventListener('keydown', (event) => this.onKeyDown(event), true);
    element('sidebar-closebutton').addEventListener('click', () => this.focusPlace());
    element('nk-previous').onclick = () => this.later(() => this.visit(this.position - 1));
    element('nk-next').onclick = () => this.later(() => this.visit(this.position + 1));
    element('nk-fold').onclick = () => this.later(() => {
      this.scopes.overview();
      return this.begin();
    });
  }

  // The whole graph is one stop for Tab. The up and down arrows go from node to node.
  onKeyDown(event) {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (event.key === 'Escape') this.focusPlace();
    if (!step || !this.boxes || !event.target.matches('.graph-node')) return;
    event.preventDefault();
    event.stopPropagation();
    const order = [...this.boxes.keys()].sort((a, b) => a.first - b.first);
    const box = order[order.indexOf(this.scopes.boxOf(this.place)) + step];
    if (!box) return;
    this.moveTo(box.first);
    this.focusPlace();
    this.centre(box);
  }

  // `place` is a node's index, which outlasts the boxes: they are made anew whenever a scope opens.
  moveTo(place) {
    this.place = place;
    document.querySelector('.graph-node[tabindex="0"]')?.setAttribute('tabindex', -1);
    this.placeElement()?.setAttribute('tabindex', 0);
  }

  placeElement() {
    const node = this.scene.nodes.length && this.boxes?.get(this.scopes.boxOf(this.place));
    return node ? this.view.target.find(node).element : null;
  }

  focusPlace() {
    this.placeElement()?.focus({ preventScroll: true });
  }

  later(work) {
    this.queue = this.queue.then(work).catch((error) => {
      element('nk-notice').textContent = `This graph can't be drawn: ${error.message}`;
    });
  }

  async show(scene, { marks, visit }) {
    if (scene) {
      this.scene = scene;
      this.scopes = new Scopes(scene.nodes);
      this.place = scene.start[0] ?? 0;
      element('nk-fold').hidden = !this.scopes.foldable;
    }
    this.given = this.marks = marks;
    this.query = '';
    await this.tour(visit);
  }

  async search(query) {
    if (query && query === this.query) return this.visit(this.position + 1);
    this.query = query;
    const hits = query ? found(this.scene, query) : [];
    if (query && !hits.length) hits.push({ label: 'found', nodes: [] });
    this.marks = [...hits, ...this.given];
    return this.tour(hits[0]?.nodes ?? []);
  }

  async tour(stops) {
    this.stops = stops;
    this.boxes = null;
    element('nk-tour').hidden = stops.length < 2;
    const focusedLabel = document.activeElement?.closest('#nk-legend button')?.dataset.label;
    element('nk-legend').replaceChildren(...this.marks.map(({ label, fill, text, nodes }) => {
      const chip = document.createElement('button');
      chip.textContent = `${label} \u00B7 ${nodes.length.toLocaleString('en')}`;
      Object.assign(chip.style, { background: fill, color: text });
      chip.dataset.label = label;
      chip.onclick = () => this.later(() => this.tour(nodes));
      return chip;
    }));
    [...element('nk-legend').children].find((chip) => chip.dataset.label === focusedLabel)?.focus();
    await (stops.length ? this.visit(0) : this.begin());
  }

  async begin() {
    await this.draw();
    if (this.scene.start.length) this.centre(this.scopes.boxOf(this.scene.start[0]), 0.3);
  }

  async visit(position) {
    this.position = (position + this.stops.length) % this.stops.length;
    element('nk-position').textContent = `${this.position + 1} of ${this.stops.length.toLocaleString('en')}`;
    const leaf = this.scopes.leaves[this.stops[this.position]];
    if (!this.boxes?.has(leaf)) {
      this.scopes.open(leaf.parent);
      await this.draw();
    }
    this.moveTo(leaf.index);
    this.centre(leaf);
    this.view.target.select([this.boxes.get(leaf)]);
  }

  centre(box, height = 0.5) {
    const shown = this.view.target.find(this.boxes.get(box)).element.getBoundingClientRect();
    const target = element('target');
    target.scrollBy(shown.x + (shown.width - target.clientWidth) / 2, shown.y + shown.height / 2 - target.clientHeight * height);
  }

  async draw() {
    // Text has no size while the frame is hidden, and the layout needs it.
    while (!element('nk-credit').offsetWidth) await new Promise(requestAnimationFrame);
    const hadFocus = document.hasFocus() && element('target').contains(document.activeElement);
    const { boxes, graph, model } = netronModel(this.scene, this.scopes, this.marks);
    await this.view._updateTarget(model, [{ target: graph, signature: null }]);
    this.boxes = boxes;
    boxes.forEach((node, box) => this.makeInteractive(this.view.target.find(node).element, node, box));
    this.moveTo(this.place);
    if (hadFocus) this.focusPlace();
    document.body.dataset.drawn = this.scene.title;
  }

  makeInteractive(drawn, node, box) {
    if (node.mark) {
      drawn.dataset.mark = node.mark.label;
      drawn.style.setProperty('--fill', node.mark.fill);
      drawn.style.setProperty('--text', node.mark.text);
    }
    drawn.setAttribute('tabindex', -1);
    drawn.setAttribute('role', 'button');
    drawn.setAttribute('aria-label', `${node.type.identifier ?? node.type.name} ${node.name}`);
    const press = (event) => {
      event.stopPropagation();
      this.moveTo(box.first);
      if (box.children) this.later(() => this.unfold(box));
      else if (!this.live) this.view.target.activate(node, 'target');
      else {
        this.view.target.select([node]);
        parent.postMessage({ picked: this.scene.nodes[box.index].name }, '*');
      }
    };
    drawn.addEventListener('click', press, true);
    drawn.addEventListener('keydown', (event) => event.key === 'Enter' && press(event));
  }

  async unfold(scope) {
    this.scopes.open(scope);
    await this.draw();
    this.centre(this.scopes.boxOf(scope.first));
  }
}

// A page with a scene stands alone. One without is live: its parent sends scenes and hears of clicks.
export async function start(page) {
  buildPage(page.files);
  const view = new View(host(page));
  view.options.attributes = true;
  await view.start();
  const viewer = new Viewer(view, !page.scene);
  const show = ({ scene, marks }) => viewer.later(async () => viewer.show(scene && await page.unpack(scene), await page.unpack(marks)));
  if (page.scene) return show(page);
  element('nk-search').hidden = true;
  addEventListener('message', ({ source, data }) => source === parent && show(data));
  return parent.postMessage({ ready: true }, '*');
}
