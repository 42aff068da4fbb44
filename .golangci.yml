version: "2"

run:
  tests: true
  allow-parallel-runners: true

linters:
  default: standard # errcheck, govet, ineffassign, staticcheck, unused
  enable:
    - asciicheck
    - bidichk
    - bodyclose
    - copyloopvar
    - depguard
    - durationcheck
    - errname
    - errorlint
    - gocheckcompilerdirectives
    - gocritic
    - intrange
    - makezero
    - misspell
    - nilnesserr
    - nolintlint
    - reassign
    - revive
    - unconvert
    - usestdlibvars
    - usetesting
    - wastedassign
  settings:
    depguard:
      rules:
        public-api-only:
          files: ["**/fabric/stream/*.go", "!$test"]
          deny:
            - pkg: github.com/xfab-io/xfab/fabric/internal
              desc: streams are built on the public API
    errcheck:
      exclude-functions:
        - fmt.Fprint
        - fmt.Fprintf
        - fmt.Fprintln
        - (*github.com/xfab-io/xfab/fabric/test/multiproc.Side).Fails # returns the error that it has checked
    gocritic:
      disabled-checks:
        - ifElseChain
        - mapKey # tables of input have blanks on purpose
    govet:
      enable: [nilness, unusedwrite]
    nolintlint:
      require-explanation: true
      require-specific: true
    revive:
      rules:
        - name: context-as-argument
          arguments: [{ allowTypesBefore: "*testing.T,*testing.B,testing.TB" }]
        - name: error-return
        - name: error-strings
        - name: exported
        - name: increment-decrement
        - name: indent-error-flow
        - name: package-comments
        - name: range
        - name: receiver-naming
        - name: superfluous-else
        - name: unreachable-code
        - name: var-declaration
    usetesting:
      context-background: false
      os-setenv: false # each side of a test is a process of its own
  exclusions:
    generated: strict
    presets:
      - std-error-handling # Close, Flush and Remove on the way out
    rules:
      # Only what users import must have every name documented.
      - path: (^|/)internal/|^fabric/test/|_test\.go$
        linters: [revive]
        text: "^exported:"
      # cgo's own rewriting of a call compares 0 with 0.
      - source: 'C\.x[fv]_'
        linters: [gocritic]
        text: dupSubExpr

issues:
  max-issues-per-linter: 0
  max-same-issues: 0

formatters:
  enable: [gofmt, goimports]
