// The part of the playground that runs in the browser. storage.py and turns.py describe what it stores.
window.playground = (() => {
  const CHAT = "unmask-chat", TAB = "unmask-tab", SETTING = "unmask-setting-", VERSION = 1;
  let unsaved = ""; // turns that the browser refused to store
  let turnIsOpen = false; // from Send until the turn is stored or the chat is cleared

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

    resetSettings() {
      settingKeys().forEach((key) => localStorage.removeItem(key));
      location.reload();
    },

    openTurn() {
      turnIsOpen = true;
      return chat();
    },

    // Runs when a turn ends in any way, and twice after Stop or Clear. Returns the last three arguments' new values.
    closeTurn(messageKey, line, live, message) {
      const unchanged = { __type__: "update" };
      if (!turnIsOpen) return ["", "", unchanged];
      if (!line) return [unchanged, markStopped(live), unchanged];
      turnIsOpen = false;
      unsaved += `\n${line}`;
      attempt(() => {
        localStorage.setItem(CHAT, chat());
        unsaved = "";
      });
      if (message !== JSON.parse(line).question) return ["", "", unchanged]; // the visitor wrote meanwhile
      keep(messageKey, "");
      return ["", "", ""];
    },

    clearChat() {
      turnIsOpen = false;
      unsaved = "";
      attempt(() => localStorage.removeItem(CHAT));
      return "";
    },
  };
})();
