// Asks each question with streamed responses, runs the tool, and prints what it saw as JSON.
import OpenAI from "openai";
import type { Response, ResponseInput, ResponseStreamEvent } from "openai/resources/responses/responses";

const { request, questions, capitals, helper } = JSON.parse(process.argv[2]);
const client = new OpenAI({ maxRetries: 0 });
const seen: ResponseStreamEvent[][] = [];

async function respond(input: string | ResponseInput) {
  const asked: OpenAI.Responses.ResponseCreateParamsStreaming = { ...request, input, stream: true };
  const events: ResponseStreamEvent[] = [];
  let response: Response | undefined;
  if (helper) {
    response = await client.responses.stream(asked).on("event", (e) => events.push(e)).finalResponse();
  } else {
    for await (const event of await client.responses.create(asked)) {
      events.push(event);
      if (event.type === "response.completed") response = event.response;
    }
  }
  seen.push(events);
  return response!.output.filter((item) => item.type === "function_call");
}

for (const question of questions) {
  let calls = await respond(question);
  while (calls.length) {
    calls = await respond(
      calls.map((call) => ({
        type: "function_call_output",
        call_id: call.call_id,
        output: capitals[JSON.parse(call.arguments).land],
      })),
    );
  }
}
console.log(JSON.stringify(seen));
