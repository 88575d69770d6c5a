const js = require("@eslint/js");
const globals = require("globals");

module.exports = [{ ignores: ["*.cjs"] }, js.configs.recommended, { languageOptions: { globals: globals.browser } }];
