import js from '@eslint/js'

export default [
  js.configs.recommended,
  { languageOptions: { globals: { fetch: 'readonly', process: 'readonly' } } },
  // tsc knows the browser's names, and checks them there.
  { files: ['web/*.js'], rules: { 'no-undef': 'off' } },
]
