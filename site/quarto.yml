project:
  type: website
  output-dir: _site
  render: ["**/*.md", "**/*.ipynb"]

format:
  html:
    theme: cosmo
    css: site/site.css
    toc: true
    code-overflow: wrap
    tbl-colwidths: false
    # Browsers render MathML natively, so the formulas need no network access.
    html-math-method: mathml
    grid: { body-width: 1050px }

website:
  title: difnb
  search: true
  page-navigation: true
  sidebar:
    style: docked
    collapse-level: 1
    contents:
      - { text: Home, href: index.md }
      - { text: Contents, href: nbs/index.ipynb }
      # build.py fills these sections from nbs/index.ipynb and the directories of nbs/.
      - { section: Reading path, contents: [] }
      - { section: Manual, contents: docs/*.md }
      - { section: Jobs, contents: [] }
      - { section: Reference, contents: [] }
      - { text: API, href: api.ipynb }
      - CHANGELOG.md
