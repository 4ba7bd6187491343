// A panel that shows one page of an API list, newest first.

import { get } from "./api.js";
import { render } from "./dom.js";
import { refresh } from "./poll.js";
import { button } from "./widgets.js";

export class PagedList {
  #cursors = [];
  #shown;

  /** The panel's id is the list's route. */
  constructor(panel, query, row, whenEmpty) {
    Object.assign(this, { panel, query, row, whenEmpty });
    panel.tabIndex = -1;
  }

  filter(changes) {
    this.query = { ...this.query, ...changes };
    this.#cursors = [];
    refresh();
  }

  async update() {
    const query = { ...this.query, after: this.#cursors.at(-1) };
    const page = await get(this.panel.id, query);
    const rows = this.panel.querySelector(".rows");
    if (this.#shown !== JSON.stringify(query)) rows.replaceChildren();
    this.#shown = JSON.stringify(query);
    render(rows, page.data.length ? page.data.map(this.row) : this.whenEmpty());
    const cursors = this.#cursors;
    render(
      this.panel.querySelector("footer"),
      query.after && button("Newer", this.panel.id, () => (this.#cursors = cursors.slice(0, -1))),
      page.has_more && button("Older", this.panel.id, () => (this.#cursors = [...cursors, page.last_id])),
    );
  }
}
