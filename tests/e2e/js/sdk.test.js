// Drives a node with E2B's JavaScript SDK: the package that the variable SDK names. test_sdks.py runs it.

import assert from 'node:assert/strict'
import { after, before, test } from 'node:test'

assert.ok(process.env.E2B_API_URL?.startsWith('http://127.0.0.1:'), 'the SDK must be pointed at a local node')
const { CommandExitError, Sandbox, Volume } = await import(process.env.SDK)

const patient = { timeoutMs: 600_000, requestTimeoutMs: 600_000 }
const metadata = { 'the key': 'a&b=100% +' }
let sandbox

before(async () => {
  sandbox = await Sandbox.create({ ...patient, metadata, envs: { GREETING: 'hello' } })
})
after(() => sandbox.kill())

test('commands stream, fail and take input', async () => {
  assert.equal((await sandbox.commands.run('echo $GREETING $USER')).stdout, 'hello user\n')
  await assert.rejects(sandbox.commands.run('exit 3'), (error) => error instanceof CommandExitError && error.exitCode === 3)
  const cat = await sandbox.commands.run('head -n 1', { background: true, stdin: true })
  await sandbox.commands.sendStdin(cat.pid, 'línea\n')
  assert.equal((await cat.wait()).stdout, 'línea\n')
})

test('files are written, watched and fetched by a signed URL', async () => {
  await sandbox.files.makeDir('work')
  const seen = Promise.withResolvers()
  const watch = await sandbox.files.watchDir('work', seen.resolve)
  await sandbox.files.write('work/a b.txt', 'contents')
  assert.equal((await seen.promise).name, 'a b.txt')
  await watch.stop()
  assert.deepEqual((await sandbox.files.list('work')).map((entry) => entry.size), [8])
  assert.equal(await (await fetch(await sandbox.downloadUrl('work/a b.txt'))).text(), 'contents')
})

test('several files in one request keep the names that had to be escaped', async () => {
  const names = ['a\\b', 'line\nend', 'say"hi', 'two\\\\']
  await sandbox.files.write(names.map((name) => ({ path: `names/${name}`, data: name })))
  assert.deepEqual((await sandbox.files.list('names')).map((entry) => entry.name), names)
})

test('it is listed by its metadata, and described', async () => {
  const listed = await Sandbox.list({ query: { metadata } }).nextItems()
  assert.deepEqual(listed.map((info) => info.sandboxId), [sandbox.sandboxId])
  await sandbox.setTimeout(1_000_000)
  const info = await sandbox.getInfo()
  assert.deepEqual([info.state, info.metadata], ['running', metadata])
  assert.ok(info.endAt - info.startedAt > 1_000_000)
  assert.ok((await sandbox.getMetrics())[0].memTotal > 0)
})

test('a pause, a fork and a snapshot keep what is in memory', async () => {
  await sandbox.files.write('/dev/shm/state', 'kept')
  assert.equal(await sandbox.pause(), true)
  assert.equal(await sandbox.pause(), false)
  assert.equal(await sandbox.isRunning(), false)
  await sandbox.connect(patient)
  const { snapshotId } = await sandbox.createSnapshot()
  for (const copy of [...(await sandbox.fork({ count: 1, ...patient })), await Sandbox.create(snapshotId, patient)]) {
    assert.equal(await copy.files.read('/dev/shm/state'), 'kept')
    await copy.kill()
  }
  assert.equal(await Sandbox.deleteSnapshot(snapshotId), true)
})

test('a volume is mounted, and shares its files with its content API', async () => {
  const volume = await Volume.create('from-js')
  const holder = await Sandbox.create({ ...patient, volumeMounts: { '/mnt/data': volume } })
  await volume.writeFile('/a b.txt', 'contents')
  assert.equal(await holder.files.read('/mnt/data/a b.txt'), 'contents')
  assert.deepEqual((await volume.list('/')).map((entry) => entry.path), ['/a b.txt'])
  assert.equal(await volume.exists('/missing'), false)
  await holder.kill()
  assert.equal(await Volume.destroy(volume.volumeId), true)
})

test('a kill ends a running command with a clear error', async () => {
  const sleeper = await sandbox.commands.run('sleep 1000', { background: true, timeoutMs: 0 })
  const ended = assert.rejects(sleeper.wait(), /killed or reached its end of life/)
  await sandbox.kill()
  await ended
  assert.equal(await Sandbox.kill(sandbox.sandboxId), false)
})
