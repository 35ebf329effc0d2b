// Moves files between the page and the kernel, a piece at a time. A cancelled transfer gets no more replies.

const PIECE_BYTES = 1 << 20; // Jupyter's socket refuses messages over 10 MB

const newId = () => Math.random().toString(36).slice(2); // transfers may overlap

function ask(model, action, values, buffers = []) {
  return new Promise((resolve) => {
    const hear = (reply, [piece] = []) => {
      if (reply.id !== values.id) return;
      model.off('msg:custom', hear);
      resolve({ ...reply, piece });
    };
    model.on('msg:custom', hear);
    model.send({ action, values, wants_reply: true }, undefined, buffers);
  });
}

// `fields` are those of the input's form, and say how the files are to be read.
async function upload(model, input, fields) {
  const files = [...input.files];
  input.value = ''; // or choosing the same file again would be no change
  if (!files.length) return;
  const id = newId();
  const size = files.reduce((sum, file) => sum + file.size, 0);
  await ask(model, 'begin_upload', { id, names: files.map((file) => file.name), size });
  for (const [index, file] of files.entries()) {
    for (let offset = 0; offset < file.size; offset += PIECE_BYTES) {
      await ask(model, 'upload_piece', { id, index }, [await file.slice(offset, offset + PIECE_BYTES).arrayBuffer()]);
    }
  }
  model.send({ action: 'finish_upload', values: { id, purpose: input.dataset.purpose, fields } });
}

async function download(model, values) {
  const id = newId();
  const { name, size } = await ask(model, 'download', { id, ...values });
  const pieces = [];
  for (let received = 0; received < size; received += pieces.at(-1).size) {
    pieces.push(new Blob([(await ask(model, 'download_piece', { id })).piece]));
  }
  const link = Object.assign(document.createElement('a'), { download: name, href: URL.createObjectURL(new Blob(pieces)) });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}
