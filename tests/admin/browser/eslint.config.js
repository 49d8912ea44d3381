// For the page and for its test. Run from the repository's root, as .ci/admin does.

import js from "@eslint/js";
import globals from "globals";

export default [
  js.configs.recommended,
  { rules: { eqeqeq: "error", "no-var": "error", "prefer-const": "error", "no-eval": "error" } },
  {
    files: ["src/admin/page/*.js"],
    languageOptions: { globals: globals.browser },
    rules: {
      "no-restricted-properties": [
        "error",
        ...["innerHTML", "outerHTML", "insertAdjacentHTML"].map((property) => ({ property })),
      ],
    },
  },
  { files: ["tests/admin/browser/*.js"], languageOptions: { globals: { ...globals.node, ...globals.browser } } },
];
