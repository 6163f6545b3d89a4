// Starts the image that the variable IMAGE names with E2B's JavaScript SDK. test_images_by_name.py runs it.

import assert from 'node:assert/strict'
import { test } from 'node:test'

import { Sandbox } from 'e2b'

assert.ok(process.env.E2B_API_URL?.startsWith('http://127.0.0.1:'), 'the SDK must be pointed at a local node')

test('an image is started by its name', async () => {
  const sandbox = await Sandbox.create(process.env.IMAGE, { timeoutMs: 600_000, requestTimeoutMs: 600_000 })
  assert.equal((await sandbox.commands.run('echo $(whoami) $PWD $(cat name)')).stdout, 'root /app js\n')
  assert.equal((await sandbox.getInfo()).templateId, process.env.IMAGE)
  await sandbox.kill()
})

test('an unknown image is named in the error', async () => {
  await assert.rejects(Sandbox.create('docker://unknown:js'), /image docker:\/\/unknown:js: .* 404/)
})
