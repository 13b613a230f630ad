- id: adcc-gradcheck
  name: adcc gradcheck
  description: Verifies the gradients in changed kernel files and notebooks, in an environment of its own.
  entry: adcc gradcheck --if-present
  language: python
  types_or: [python, jupyter]
  require_serial: true # each check uses all cores

- id: adcc-gradcheck-system
  name: adcc gradcheck
  description: The same with the adcc on your PATH, so that the files can import all that your project has installed.
  entry: adcc gradcheck --if-present
  language: system
  types_or: [python, jupyter]
  require_serial: true
