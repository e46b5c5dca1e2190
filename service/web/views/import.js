// The page that previews and imports a spreadsheet of chains and past readings.

import { callApi } from "../api.js";
import { h, renderAnchor, renderMetrics, renderPanel, renderTable } from "../dom.js";
import { formatPercent, formatSentence } from "../format.js";
import { renderButton, renderInput, runAction } from "../forms.js";
import { formatDay, formatSize, renderTextInput } from "../register.js";

const ACCEPTED_TYPES = ".csv,.tsv,.txt,.xlsx,.xlsm";
const MAX_LISTED_ROWS = 200;
const COLUMN_MEANINGS = {
  asset: "asset number",
  chain: "chain size",
  nominal: "length when new",
  pitches: "pitches measured",
  dated: "readings of that date",
  installed: "date of a new chain",
  u: "uncertainty",
};

const formatRow = ({ sheet, row }) => (sheet ? `${sheet}, ${row}` : row);

function renderSection(title, columns, rows, totalCount = rows.length) {
  const shown = rows.slice(0, MAX_LISTED_ROWS);
  const note =
    totalCount > shown.length && h("p.muted", `The first ${shown.length} of ${totalCount}.`);
  return rows.length > 0 && [h("h3", title), renderTable(columns, shown), note];
}

function renderDetails(result) {
  const meanings = Object.entries(result.columns).map(
    ([heading, role]) => `${heading} → ${role ? (COLUMN_MEANINGS[role] ?? role) : "ignored"}`,
  );
  const problems = result.problems.map((problem) => [
    formatRow(problem),
    formatSentence(problem.reason),
  ]);
  const chains = result.new_chains.map((chain) => [
    chain.asset,
    chain.name,
    formatSize(chain),
    `${chain.limit_pct} %`,
  ]);
  const readings = result.preview.map((reading) => [
    formatRow(reading),
    reading.asset,
    formatDay(reading.date),
    reading.kind === "new_chain" ? "new chain" : formatPercent(reading.elongation_pct),
    reading.position,
  ]);
  return [
    h("p.muted", `Columns: ${meanings.join("; ")}`),
    problems.length > 0 && [
      h("h3", "Rows that cannot be used"),
      renderTable(["Row", "Reason"], problems),
    ],
    renderSection("New chains", ["Asset", "Name", "Chain", "Limit"], chains),
    renderSection(
      "New readings",
      ["Row", "Asset", "Date", "Wear", "Position"],
      readings,
      result.new_readings,
    ),
  ];
}

export function renderImportPage() {
  const output = h("output");
  const startPreview = () => fileField.control.files.length && sendFile({});
  const fileField = renderInput("Spreadsheet", {
    type: "file",
    accept: ACCEPTED_TYPES,
    onchange: startPreview,
  });
  const assetField = renderTextInput("Asset number, if the file has no such column", "asset", {
    onchange: startPreview,
  });

  function renderResult(result, answers) {
    const [question] = result.questions;
    if (question) {
      const renderChoice = ([value, text]) =>
        renderButton(text, () => sendFile({ ...answers, [question.parameter]: value }));
      return [
        h("h2", question.text),
        h("div.row", Object.entries(question.choices).map(renderChoice)),
      ];
    }
    const hasNews = result.new_readings + result.new_chains.length > 0;
    const importButton = renderButton(
      "Import",
      () => sendFile({ ...answers, commit: true }),
      "primary",
    );
    return [
      h("h2", result.committed ? "Imported" : "Preview: nothing is stored yet"),
      renderMetrics(
        ["New chains", result.new_chains.length],
        ["New readings", result.new_readings],
        ["Already there", result.duplicates],
        ["Unusable rows", result.unusable_rows],
      ),
      h("p", result.committed ? renderAnchor("#/", "Back to the plant") : hasNews && importButton),
      renderDetails(result),
    ];
  }
  function sendFile(answers) {
    const query = { ...answers, asset: assetField.control.value.trim() || null };
    const options = { query, body: fileField.control.files[0] };
    return runAction(output, async () =>
      renderResult(await callApi("POST", "chains/import", options), answers),
    );
  }

  const instructions = h(
    "p",
    "Choose a CSV or xlsx file with a row for each reading: the asset number, the chain's size or pitch, ",
    "the date, and either a length over a number of pitches or an elongation in percent.",
  );
  return [
    h("h1", "Import readings"),
    renderPanel("", instructions, h("div.row", fileField, assetField), output),
  ];
}
