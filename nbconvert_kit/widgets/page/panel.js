// Shows the HTML that Python renders, and sends its clicks and forms back as actions. It follows `transfers.js`.

const identity = (control) => {
  const owner = control.closest('[data-action]');
  return [control.tagName, control.name, control.dataset.key, owner?.dataset.action, owner?.dataset.with].join();
};

// What the user typed, opened and focused survives the new HTML.
function replace(el, html, touched) {
  const focused = el.contains(document.activeElement) && document.activeElement;
  const [focusedIdentity, focusedKey] = focused ? [identity(focused), focused.dataset.key] : [];
  const subject = el.firstElementChild?.dataset.subject;
  el.innerHTML = html;
  if (el.firstElementChild?.dataset.subject !== subject) el.parentNode?.scrollTo(0, 0);
  const controls = [...el.querySelectorAll('button, input, select, summary')];
  for (const control of controls) {
    const old = touched.get(identity(control));
    if (old && control.tagName === 'SUMMARY') control.parentNode.open = old.parentNode.open;
    else if (old && control.type !== 'file') Object.assign(control, { value: old.value, checked: old.checked });
    if (old) touched.set(identity(control), control);
  }
  if (focused) {
    const same = controls.find((control) => identity(control) === focusedIdentity);
    const successor = focusedKey && el.querySelector(`button[data-key="${CSS.escape(focusedKey)}"]:enabled`); // such as Undo
    (same || successor || el).focus({ preventScroll: true });
  }
  const current = el.querySelector('[aria-current=step]');
  current?.closest('ol').scrollTo({ left: current.offsetLeft - el.clientWidth / 2 });
}

// If only progress has moved, the rest stays: a Cancel button that is replaced under the pointer gets no click.
function advance(el, oldHtml, newHtml) {
  if (!el.querySelector('[data-progress]')) return false;
  const [old, fresh] = [oldHtml, newHtml].map((innerHTML) => Object.assign(document.createElement('div'), { innerHTML }));
  const bars = [...fresh.querySelectorAll('[data-progress]')];
  [...old.querySelectorAll('[data-progress]'), ...bars].forEach((bar) => bar.remove());
  if (old.innerHTML !== fresh.innerHTML) return false;
  el.querySelectorAll('[data-progress]').forEach((bar, index) => bar.replaceWith(bars[index]));
  return true;
}

// The values in data-with, and the fields of a form. A field may belong to a group, or a tick to a list.
function valuesOf(control, form) {
  const values = JSON.parse(control.dataset.with ?? '{}');
  for (const { name, value, type, checked, dataset } of form?.elements ?? []) {
    if (!name || dataset.action || (type === 'checkbox' && !checked)) continue;
    if (dataset.list) values[dataset.list].push(name);
    else if (dataset.group) values[dataset.group][name] = value;
    else values[name] ??= value;
  }
  return values;
}

function copy(button, text) {
  getSelection().selectAllChildren(text);
  // Unlike navigator.clipboard, this also works on a server without https.
  button.textContent = document.execCommand('copy') ? 'Copied' : 'Selected: press Ctrl+C';
}

function listen(model, el, touched) {
  const send = (control, values) => model.send({ action: control.dataset.action, values });
  el.addEventListener('click', (event) => {
    const { target } = event;
    // The second half of a double click would land on the next stage's button.
    if (event.detail > 1 && target.closest('.nk-work')) return event.preventDefault();
    const control = target.closest('button, summary') ?? target.closest('[data-lights]')?.querySelector('.nk-link');
    if (!control) return;
    const { dataset } = control;
    if (control.tagName === 'SUMMARY') touched.set(identity(control), control);
    else if (dataset.action) send(control, valuesOf(control, dataset.fields && el.querySelector(dataset.fields)));
    else if (dataset.copy) copy(control, el.querySelector(dataset.copy));
    else if ('download' in dataset) download(model, valuesOf(control.form, control.form));
  });
  el.addEventListener('submit', (event) => {
    event.preventDefault();
    send(event.target, valuesOf(event.target, event.target));
  });
  el.addEventListener('keydown', (event) => {
    if (event.key !== 'Enter' || event.isComposing || !event.target.matches('input:not([type=file])')) return;
    event.preventDefault();
    event.target.form.requestSubmit(); // JupyterLab stops the browser from doing so
  });
  el.addEventListener('change', ({ target }) => {
    if (target.dataset.action) send(target, { [target.name]: target.value });
  });
  el.addEventListener('input', ({ target }) => {
    if (!target.matches('[data-action], [type=search]')) touched.set(identity(target), target);
  });
  el.addEventListener('toggle', ({ target }) => {
    if (target.open && target.contains(document.activeElement)) target.scrollIntoView({ block: 'nearest' });
  }, true);
}

function render({ model, el }) {
  const touched = new Map();
  let shown = '';
  const show = () => {
    const html = model.get('html');
    if (!advance(el, shown, html)) replace(el, html, touched);
    shown = html;
    // On the input itself, since it may have left the page by the time that the user has chosen a file.
    for (const input of el.querySelectorAll('input[type=file]')) {
      input.onchange = () => upload(model, input, valuesOf(input.form, input.form));
    }
  };
  el.classList.add('nk', 'nk-panel', 'mathjax_ignore');
  el.tabIndex = -1;
  el.dataset.lmSuppressShortcuts = 'true'; // or Enter on a button would edit the cell
  listen(model, el, touched);
  model.on('change:html', show);
  show();
}

export default { render };
