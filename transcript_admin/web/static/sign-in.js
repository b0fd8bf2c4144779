// Gives the browser the token as this port's password, which `fetch` cannot do.
"use strict";

const onward = new URL(location);
const request = new XMLHttpRequest();
const { user } = document.getElementById("onward").dataset;
request.open("HEAD", "/?enter=1", true, user, onward.searchParams.get("token"));
onward.searchParams.delete("token");
request.onload = () => ![401, 403].includes(request.status) && location.replace(onward);
request.send();
