// A strict HTTP/1 server. It answers with the body and the trailers that it was sent, and a trailer of its own.

import { createServer } from "node:http";
import { env } from "node:process";
import { text } from "node:stream/consumers";

createServer(async (request, response) => {
  const body = await text(request).catch(() => undefined);
  response.write(JSON.stringify({ target: request.url, body, trailers: request.trailers }));
  response.addTrailers({ "X-Answered": "yes" });
  response.end();
}).listen(Number(env.PORT), env.HOST);
