import js from "@eslint/js";

const names = `AbortSignal addEventListener clearTimeout console CSS document Element fetch getSelection history HTMLButtonElement
  HTMLInputElement localStorage location matchMedia Node performance scrollTo sessionStorage setTimeout URLSearchParams`;
const globals = Object.fromEntries(names.split(/\s+/).map((name) => [name, "readonly"]));

export default [js.configs.recommended, { languageOptions: { globals } }];
