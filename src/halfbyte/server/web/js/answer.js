// One answer while it streams into its message.

import { complete } from "./api.js";
import { addMessage, branch, fullText } from "./conversation.js";
import { sampling, settings } from "./settings.js";

const SAMPLE_MS = 250;
const SAMPLES_PER_SPEED = 4;

export class Answer {
  #abort = new AbortController();
  #samples = []; // the server's timings, a few times a second
  #reasoningSince = null;
  reading = null; // {processed, total} tokens of the prompt
  speeds = []; // tokens a second, each over the last few samples

  /** Adds an empty answer to the message whose id is `parent`. */
  constructor(conversation, parent, model) {
    this.conversation = conversation;
    this.message = addMessage(conversation, parent, { role: "assistant", content: "", model });
  }

  /** Resolves when the answer has ended, however it did. */
  async run(effort, onchange) {
    const { message } = this;
    const system = settings.system?.trim() ? [{ role: "system", content: settings.system }] : [];
    const turns = branch(this.conversation).map((turn) => ({ role: turn.role, content: fullText(turn) }));
    const messages = [...system, ...turns.filter(({ content }) => content)];
    const body = { model: message.model, messages, reasoning_effort: effort || undefined, ...sampling() };
    try {
      for await (const chunk of complete(body, this.#abort.signal)) {
        this.#take(chunk);
        onchange();
      }
    } catch (error) {
      const stopped = this.#abort.signal.aborted;
      Object.assign(message, stopped ? { finish: "stopped" } : { finish: "error", error: error.message });
    }
  }

  stop() {
    this.#abort.abort();
  }

  #take({ choices: [choice], prompt_progress, timings }) {
    const { message } = this;
    const { content, reasoning_content } = choice?.delta ?? {};
    if (prompt_progress) this.reading = prompt_progress;
    if (timings) this.#time(timings);
    if (content) message.content += content;
    if (choice?.finish_reason) message.finish = choice.finish_reason;
    if (reasoning_content) {
      this.#reasoningSince ??= performance.now();
      message.reasoning = (message.reasoning ?? "") + reasoning_content;
      message.usage = {
        ...message.usage,
        reasoning_seconds: (performance.now() - this.#reasoningSince) / 1000,
      };
    }
  }

  #time(timings) {
    this.message.usage = {
      ...this.message.usage,
      prompt_tokens: timings.cache_n + timings.prompt_n,
      cached_tokens: timings.cache_n,
      prompt_speed: timings.prompt_per_second,
      output_tokens: timings.predicted_n,
      output_speed: timings.predicted_per_second,
    };
    if (timings.predicted_ms - this.#samples.at(-1)?.predicted_ms < SAMPLE_MS) return;
    const [earlier] = this.#samples;
    this.#samples = [...this.#samples, timings].slice(-SAMPLES_PER_SPEED);
    if (!earlier) return;
    const seconds = (timings.predicted_ms - earlier.predicted_ms) / 1000;
    this.speeds.push((timings.predicted_n - earlier.predicted_n) / seconds);
  }
}
