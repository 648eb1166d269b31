// Drives the server with the TypeScript SDK, which checks every message and result against its own schemas.
//
//   npm install --prefix ../mcp-client @modelcontextprotocol/sdk
//   NODE_PATH=../mcp-client/node_modules node scripts/second_client.mjs .venv/bin/tracelens-mcp TRACE [BUNDLE]
import assert from "node:assert/strict";
import { mkdtempSync, rmSync } from "node:fs";
import { createRequire } from "node:module";
import { tmpdir } from "node:os";
import { join, resolve } from "node:path";

const require = createRequire(import.meta.url); // unlike import, it honours NODE_PATH
const { Client } = require("@modelcontextprotocol/sdk/client/index.js");
const { StdioClientTransport } = require("@modelcontextprotocol/sdk/client/stdio.js");

const [program, trace, bundle] = process.argv.slice(2).map((path) => resolve(path));
assert(trace, "usage: second_client.mjs PROGRAM TRACE [BUNDLE]");
const scratch = mkdtempSync(join(tmpdir(), "tracelens-client-"));

const VALUES = {
  trace, bundle, path: trace, reference: trace, output_dir: scratch, output: join(scratch, "tables.xlsx"),
  format: "xlsx", changes: [{ category: "gemm", speedup: 2 }], op: "gemm", shapes: [[4096, 4096], [4096, 4096]],
  shape: [4096, 4096, 4096], dtype: "bf16", arch: "MI300X", plot: true,
};

function argumentsFor({ inputSchema: { properties, required = [] } }) {
  const needsNoFile = !["trace", "path", "bundle"].some((name) => name in properties);
  const wanted = [...required, "trace", "plot", ...(needsNoFile ? ["dtype", "arch"] : [])];
  return Object.fromEntries(wanted.filter((name) => name in properties).map((name) => [name, VALUES[name]]));
}

async function callEveryTool(client) {
  const { tools } = await client.listTools();
  // `inspect` goes last, for it needs an id from another tool's rows.
  for (const tool of tools.sort((a, b) => (a.name === "inspect") - (b.name === "inspect"))) {
    const given = argumentsFor(tool);
    if (Object.values(given).includes(undefined)) {
      console.log(`${tool.name}: skipped, for want of an input`);
      continue;
    }
    const progress = [];
    const onprogress = (update) => progress.push(update.progress);
    const result = await client.callTool({ name: tool.name, arguments: given }, undefined, { onprogress });
    const [{ text }, ...images] = result.content;
    assert(!result.isError || /^(not_available|empty_att): /.test(text), `${tool.name}: ${text}`);
    assert(progress.every((value, index) => index === 0 || value > progress[index - 1]), "progress must rise");
    VALUES.id ??= result.structuredContent?.rows?.[0]?.example_id;
    const outcome = result.isError ? text.split(":")[0] : `${text.length} characters`;
    console.log(`${tool.name}: ${outcome}, ${images.length} images, ${progress.length} progress updates`);
  }
}

async function readPromptsAndResources(client) {
  const { prompts } = await client.listPrompts();
  for (const { name } of prompts) assert((await client.getPrompt({ name })).messages[0].content.text);
  await client.listResourceTemplates();
  const { resources } = await client.listResources();
  for (const { uri } of resources) assert((await client.readResource({ uri })).contents[0].text);
  console.log(`${prompts.length} prompts, ${resources.length} resources`);
}

const client = new Client({ name: "second-client", version: "1" });
client.onerror = (error) => {
  console.error(error);
  process.exitCode = 1;
};
try {
  await client.connect(new StdioClientTransport({ command: program, env: { TRACELENS_CACHE_DIR: join(scratch, "cache") } }));
  assert(client.getInstructions());
  await callEveryTool(client);
  await readPromptsAndResources(client);
  const refused = await client.callTool({ name: "load_trace", arguments: { path: join(scratch, "missing") } });
  assert.match(refused.content[0].text, /^not_found: /);
  await client.ping();
} finally {
  await client.close();
  rmSync(scratch, { recursive: true, force: true });
}
