// Reads runs and prints results as driver.py describes.
import { readFileSync } from "node:fs";
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const MODEL = "fake-model";
const connect = {
  chat: (options) => createOpenAICompatible({ name: "tokensieve", ...options })(MODEL),
  responses: (options) => createOpenAI(options).responses(MODEL),
  messages: (options) => createAnthropic(options)(MODEL),
};
globalThis.AI_SDK_LOG_WARNINGS = false;

async function result({ url, api, stream, prompt }) {
  const ran = [];
  const note = (what, answer) => (ran.push(what), answer);
  const tools = {
    get_weather: tool({
      inputSchema: z.object({ city: z.string() }),
      execute: ({ city }) => note(city, `Sun in ${city}.`),
    }),
    get_time: tool({ inputSchema: z.object({}), execute: () => note("time", "Noon.") }),
  };
  const model = connect[api]({ baseURL: `${url}/v1`, apiKey: "unused" });
  const options = { model, prompt, tools, stopWhen: stepCountIs(5) };
  const outcome = {};
  const onError = ({ error }) => (outcome.error = JSON.stringify(error));
  try {
    outcome.answer = await (stream ? streamText({ ...options, onError }) : await generateText(options)).text;
  } catch (error) {
    outcome.error = String(error);
  }
  return { ran: ran.sort(), ...outcome };
}

const results = [];
for (const run of JSON.parse(readFileSync(0, "utf8"))) results.push(await result(run));
console.log(JSON.stringify(results));
