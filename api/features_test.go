package api

import (
	"fmt"
	"go/types"
	"slices"
	"strings"
)

// features returns one line for each thing that a user of pkg can rely on. A
// compatible change adds lines and alters none, so parameters go unnamed, and an
// interface, which breaks its implementers by growing, is one line.
func features(pkg *types.Package) (lines []string) {
	name := func(t types.Type) string {
		return types.TypeString(unnamed(t), func(p *types.Package) string {
			if p == pkg {
				return ""
			}
			return strings.TrimPrefix(p.Path(), module)
		})
	}
	signature := func(f types.Object) string { return f.Name() + strings.TrimPrefix(name(f.Type()), "func") }
	add := func(format string, args ...any) {
		lines = append(lines, strings.TrimPrefix(pkg.Path(), module)+": "+fmt.Sprintf(format, args...))
	}

	add("package %s", pkg.Name())
	for _, id := range pkg.Scope().Names() {
		o := pkg.Scope().Lookup(id)
		if !o.Exported() {
			continue
		}
		switch o := o.(type) {
		case *types.Const:
			add("const %s %s = %s", id, name(o.Type()), o.Val().ExactString())
		case *types.Var:
			add("var %s %s", id, name(o.Type()))
		case *types.Func:
			add("func %s", signature(o))
		case *types.TypeName:
			if o.IsAlias() {
				add("type %s = %s", id, name(types.Unalias(o.Type())))
				continue
			}
			if s, ok := o.Type().Underlying().(*types.Struct); ok {
				add("type %s struct", id)
				for i := range s.NumFields() {
					switch f := s.Field(i); {
					case f.Exported() && f.Embedded():
						add("type %s embeds %s", id, name(f.Type()))
					case f.Exported():
						add("type %s field %s", id, strings.TrimSpace(f.Name()+" "+name(f.Type())+" "+s.Tag(i)))
					}
				}
			} else {
				add("type %s %s", id, name(o.Type().Underlying()))
			}
			if isValue(o.Type()) && types.Comparable(o.Type()) {
				add("type %s is comparable", id)
			}
			for _, receiver := range []types.Type{o.Type(), types.NewPointer(o.Type())} {
				for m := range types.NewMethodSet(receiver).Methods() {
					onValue := types.NewMethodSet(o.Type()).Lookup(pkg, m.Obj().Name()) != nil
					if m.Obj().Exported() && onValue == (receiver == o.Type()) {
						add("method (%s) %s", name(receiver), signature(m.Obj()))
					}
				}
			}
		}
	}
	slices.Sort(lines)
	return lines
}

// isValue is false for a handle: a struct that has no exported field, and no
// method but through a pointer. Nobody compares those, and their insides may change.
func isValue(t types.Type) bool {
	s, ok := t.Underlying().(*types.Struct)
	return !ok || types.NewMethodSet(t).Len() > 0 || slices.ContainsFunc(slices.Collect(s.Fields()), (*types.Var).Exported)
}

// unnamed returns a function's type without the names of its parameters and results.
func unnamed(t types.Type) types.Type {
	f, ok := t.(*types.Signature)
	if !ok || f.TypeParams() != nil {
		return t
	}
	strip := func(tuple *types.Tuple) *types.Tuple {
		var vars []*types.Var
		for v := range tuple.Variables() {
			vars = append(vars, types.NewParam(0, nil, "", unnamed(v.Type())))
		}
		return types.NewTuple(vars...)
	}
	return types.NewSignatureType(nil, nil, nil, strip(f.Params()), strip(f.Results()), f.Variadic())
}
