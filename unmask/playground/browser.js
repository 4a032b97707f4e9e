// The part of the playground that runs in the browser. page.py and chat.py describe what it stores.
window.playground = (() => {
  const CHAT = "unmask-chat", TAB = "unmask-tab", SETTING = "unmask-setting-", VERSION = 1;
  let unsaved = ""; // turns that the browser refused to store
  let turnIsOpen = false; // from Send until the turn is stored or the chat is cleared
  let sent = null; // the message that is being answered
  const unchanged = () => ({ __type__: "update" });

  // Storage can be full or forbidden. The page then says so, and works on.
  function attempt(action) {
    try {
      return action();
    } catch {
      document.getElementById("unsaved")?.removeAttribute("hidden");
    }
  }

  const keep = (key, value) => attempt(() => localStorage.setItem(key, JSON.stringify({ version: VERSION, value })));
  const settingKeys = () => attempt(() => Object.keys(localStorage).filter((key) => key.startsWith(SETTING))) ?? [];
  const chat = () => (attempt(() => localStorage.getItem(CHAT)) ?? "") + unsaved;

  const sayStillAnswering = (isSaid) => (document.getElementById("still-answering").hidden = !isSaid);

  // A button that deletes stored work asks first. After a no, the click never reaches the button.
  const QUESTIONS = {
    ".clear-chat": "Delete the whole chat? This cannot be undone.",
    ".reset": "Reset this tab's prompt and settings? This cannot be undone. The other tabs and the chat's turns are kept.",
    ".discard": "Delete what the page cannot use? This cannot be undone.",
  };
  addEventListener("click", (event) => {
    const button = Object.keys(QUESTIONS).find((selector) => event.target.closest(selector));
    if (button && !confirm(QUESTIONS[button])) event.stopImmediatePropagation();
  }, true);

  document.addEventListener("click", ({ target }) => {
    if (!target.matches(".discard")) return;
    const { settings, turns } = target.dataset;
    attempt(() => {
      for (const [name, text] of Object.entries(JSON.parse(settings ?? "{}"))) {
        if (localStorage.getItem(SETTING + name) === text) localStorage.removeItem(SETTING + name); // unless set since
      }
      if (turns) {
        const unread = new Set(JSON.parse(turns));
        localStorage.setItem(CHAT, chat().split("\n").filter((line) => !unread.has(line)).join("\n"));
        unsaved = "";
      }
      target.closest(".notice").hidden = true;
    });
  });

  // Gradio's own events stop while its connection is down, and the visitor may type on.
  document.addEventListener("input", ({ target }) => {
    const control = target.closest(`[id^="${SETTING}"]`);
    if (control) keep(control.id, target.type === "checkbox" ? target.checked : target.value);
  });

  document.addEventListener("click", ({ target }) => {
    const tab = target.closest("[role=tab]");
    if (tab) attempt(() => localStorage.setItem(TAB, tab.dataset.tabId));
  });

  // A stage is kept in view as its results grow, until the visitor does anything else.
  const follower = new ResizeObserver(([{ target }]) => {
    target.scrollIntoView({ block: matchMedia("(max-width: 720px)").matches ? "start" : "nearest" });
  });
  for (const type of ["wheel", "pointerdown", "keydown"]) addEventListener(type, () => follower.disconnect(), true);

  // Only views.html can write this tag, since a "<" in anyone's text is escaped.
  const markStopped = (html) => html.replaceAll('<article class="card running"', '<article class="card stopped"');

  return {
    chat,
    markStopped,
    reveal: (tab) => follower.observe(document.querySelector(`#${tab} .stage`)),
    onChatElsewhere: (react) => addEventListener("storage", ({ key }) => [CHAT, null].includes(key) && react()),

    // Returns the stored settings. The page is inert until the server has put them back, which would undo any edit.
    beginRestore() {
      const name = attempt(() => localStorage.getItem(TAB)), keys = settingKeys();
      [...document.querySelectorAll("[role=tab]")].find((tab) => tab.dataset.tabId === name)?.click();
      document.body.inert = keys.length > 0;
      return JSON.stringify(Object.fromEntries(keys.map((key) => [key, localStorage.getItem(key)])));
    },

    endRestore() {
      document.body.inert = false;
    },

    fill(values) {
      Object.entries(values).forEach(([key, value]) => keep(key, value));
      return Object.values(values);
    },

    reset(defaults) {
      Object.keys(defaults).forEach((key) => attempt(() => localStorage.removeItem(key)));
      return Object.values(defaults);
    },

    // Returns the chat, the message to send, and the emptied box. The message stays stored until it has its answer.
    async openTurn(messageKey, message) {
      if (sent !== null) {
        sayStillAnswering(message !== "" && message !== sent); // a double click needs no word
        return [chat(), sent, unchanged()];
      }
      turnIsOpen = true;
      sent = message;
      // Gradio reports no end of a turn that cannot reach the server, so the box is emptied only if that is up.
      const isUp = await fetch("gradio_api/app_id").then(() => true, () => false);
      const { value } = document.querySelector(`#${messageKey} textarea`);
      if (!isUp) sent = null;
      return [chat(), message, isUp && value.startsWith(message) ? value.slice(message.length) : unchanged()];
    },

    // Runs when a turn ends in any way, and twice after Stop or Clear. Returns the last three arguments' new values.
    closeTurn(messageKey, line, live, message) {
      const isUntouched = sent !== null && message === ""; // the visitor has not begun the next message
      const box = isUntouched && !(turnIsOpen && line) ? sent : unchanged(); // an unanswered message comes back
      if (isUntouched) keep(messageKey, box === sent ? sent : "");
      sent = null;
      sayStillAnswering(false);
      if (!turnIsOpen) return ["", "", box];
      if (!line) return [unchanged(), markStopped(live), box];
      turnIsOpen = false;
      unsaved += `\n${line}`;
      attempt(() => {
        localStorage.setItem(CHAT, chat());
        unsaved = "";
      });
      return ["", "", box];
    },

    clearChat() {
      turnIsOpen = false;
      unsaved = "";
      attempt(() => localStorage.removeItem(CHAT));
      return "";
    },
  };
})();
